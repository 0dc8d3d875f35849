/* Segments, the pool, and the blocks behind buffers.
 *
 * Whatever may still read a block holds a reference to it: its owner, a call in flight, an encoded
 * value that refers to it. So there is one rule for reuse. A block goes back when the last
 * reference does, unless a forked child may still read it.
 */
#ifndef AIE_BLOCK_H
#define AIE_BLOCK_H

#include "message.h"

/* Whose memory a segment is. A worker is never sent one that can shrink: reading it could fault. */
enum source { INFERD, CALLERS_SEALED, CALLERS_DMA_BUF, CALLERS_SHRINKABLE };

struct segment {
    struct segment *next; /* in the pool, or among those of its link */
    size_t references;
    uint64_t id; /* what we call it */
    int fd;
    enum source source;
    char *base;
    size_t size;
    struct range *holes; /* of a pool's segment: sorted, and never adjacent */
    double idle_since;
    struct link *origin; /* of a worker's segment, while that worker wants to hear of frees */
    uint64_t their_id;
};

struct span {
    struct block *block;
    char *data;
    size_t length;
};

/* A buffer, then the buffers that its encoded values refer to. Each span holds a reference. */
struct payload {
    struct span *spans;
    size_t count;
};

struct block {
    size_t references;
    char *data;
    size_t length;
    struct segment *segment; /* NULL for private memory */
    struct range *range;     /* set if it is the pool's */
    uint64_t handle;         /* that frees a worker's result */
    unsigned long forks;     /* that had finished when it was made */
    bool counted;            /* in what `inferd status` shows */
    struct payload parts;    /* the blocks that its encoded values refer to */
    aie_data *visible_parts; /* the same, for `aie_decode` */
};

struct memory {
    struct segment *pool;
    size_t pool_size, quota;
    uint64_t last_segment;
    uint64_t live, live_bytes;
    uint64_t result_bytes; /* in workers' segments, also of sessions that have ended */
    struct slot *slots; /* the buffers that the caller owns */
    size_t slot_count, first_unused;
};

/* pool.c */

/* Takes over `fd`, also if it fails. */
int aie__segment_map(struct segment **dst, aie_client *client, int fd, size_t size, int protection,
                     int flags);

/* Maps a worker's segment. Takes over `fd`, also if it fails. */
int aie__segment_adopt(struct segment **dst, aie_client *client, int fd, uint64_t size);
void aie__segment_drop(aie_client *client, struct segment *segment);
int aie__block_shared(struct block **dst, aie_client *client, size_t length);

/* If `bytes` is NULL, the block is yet to be filled. */
int aie__block_private(struct block **dst, const void *bytes, size_t length);
int aie__block_result(struct block **dst, struct segment *segment, const struct part *part);
void aie__block_count(aie_client *client, struct block *block);
void aie__block_drop(aie_client *client, struct block *block);

/* Retires the segments that have been idle for long enough at `now`. */
void aie__pool_trim(aie_client *client, double now);

/* attach.c */

/* Copies a span's bytes in the way that their source asks for. */
int aie__span_read(void *dst, struct span span);

/* data.c */

/* Gives a block to the caller. Takes over the reference, also if it fails. */
int aie__publish(aie_data *dst, aie_client *client, struct block *block);
void aie__free_all(aie_client *client);

/* What to send for `src`: the same memory where a worker can read it, or else a copy. */
int aie__stage(struct payload *dst, aie_client *client, const aie_data *src);

/* A private copy, to be sent again to every new worker. */
int aie__snapshot(struct payload *dst, aie_client *client, const aie_data *src);
int aie__stage_snapshot(struct payload *dst, aie_client *client, const struct payload *snapshot);
void aie__payload_drop(aie_client *client, struct payload *payload);

#endif
