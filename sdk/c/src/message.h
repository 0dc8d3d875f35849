/* The messages of docs/protocol.md, to and from bytes. Nothing here does I/O. */
#ifndef AIE_MESSAGE_H
#define AIE_MESSAGE_H

#include "codec.h"

enum { PROTOCOL = 1, MAX_MESSAGE = 32 * 1024, MAX_PARTS = 256, MAX_NAME = 256 };

enum tag {
    TAG_CALL = 1,
    TAG_REPLY,
    TAG_CANCEL,
    TAG_TIDY,
    TAG_SHARE,
    TAG_BYE,
    TAG_FREE_NO_REUSE = 9,
    TAG_CHUNK,
    TAG_CREDIT,
    TAG_HELLO = 16,
    TAG_WELCOME,
    TAG_REFUSED,
    TAG_OPEN,
    TAG_OPENED,
    TAG_LOST,
    TAG_COUNT_BUFFERS = 24,
    TAG_BUFFER_COUNT,
};

/* OP_READY is never sent: such a call only waits for its session to be prepared. */
enum op {
    OP_PROCESS,
    OP_PREPARE,
    OP_SET_OPTION,
    OP_GET_OPTION,
    OP_RELEASE,
    OP_RESET,
    OP_READY,
    OP_STREAM,
};

/* A part of a payload: bytes inside the message, or if there are none a range of a segment. */
struct part {
    const char *bytes;
    uint64_t segment, offset, length, handle;
};

/* The limits on names, parts and inline bytes keep every message that we send within this. */
struct packet {
    size_t size;
    char bytes[MAX_MESSAGE];
};

void aie__pack_hello(struct packet *dst);
void aie__pack_open(struct packet *dst, uint64_t id, const aie_session_config *config,
                    double clock);
void aie__pack_buffer_count(struct packet *dst, uint64_t live, uint64_t bytes, uint64_t results);
void aie__pack_call(struct packet *dst, uint64_t id, enum op op, double deadline, aie_option option,
                    const struct part *parts, size_t count, uint64_t superseded);
void aie__pack_cancel(struct packet *dst, uint64_t id, bool abandoned);
void aie__pack_credit(struct packet *dst, uint64_t id, uint64_t taken);
void aie__pack_free_no_reuse(struct packet *dst, uint64_t handle);
void aie__pack_share(struct packet *dst, uint64_t segment, uint64_t size);

/* Either may be NULL. */
void aie__pack_tidy(struct packet *dst, const uint64_t *handle, const uint64_t *segment);

/* A message that has arrived. Fields that its tag does not have are zero. */
struct message {
    enum tag tag;
    uint64_t id;        /* of a call, a question or a shared segment */
    int code;           /* of a failure */
    const char *text;   /* a failure's message, the cause of Lost or the reason of Bye */
    const char *engine; /* Opened, Lost */
    struct part *parts; /* Reply, Chunk */
    uint64_t *ids;      /* the segments that Tidy retires, or the sessions that are Lost */
    size_t count;       /* of parts or ids */
    uint64_t size;      /* Share */
    uint64_t max_in_flight;
    msgpack_object info; /* Opened; for `aie__parse_info` */
    bool died;
    uint64_t running_session, running_call;
};

/* The message points into the bytes and into the zone. */
int aie__parse(struct message *dst, msgpack_zone *zone, const void *bytes, size_t size);

/* The result points only into the zone. */
int aie__parse_info(aie_engine_info *dst, msgpack_zone *zone, msgpack_object info);

/* Refuses a name that the other side would take for a malformed message. */
int aie__check_name(const char *name, const char *what);

#endif
