/* The C client of inferd.
 *
 * A function that can fail returns AIE_SUCCESS or a code, and aie_last_error() then says why.
 * Outputs come first. Only aie_infer and the functions that end in _sync wait. A timeout is in
 * seconds: 0 takes the client's, and INFINITY waits for good.
 *
 * A client, with its sessions and buffers, is for one thread at a time and for the process that
 * made it. The library starts no thread, installs no signal handler and never raises SIGPIPE.
 */
#ifndef AIE_H
#define AIE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define AIE_API __attribute__((visibility("default")))

/* Return codes. A plugin may also fail with a code of its own. */
enum {
    AIE_SUCCESS = 0,
    AIE_FAILURE = -1,
    AIE_OUT_OF_MEMORY = 1001, /* or another limit, which the text names */
    AIE_NULL_PARAM = 1002,
    AIE_ALGORITHM_ID_INVALID = 1003,
    AIE_SERVER_NOT_INIT = 1005, /* the session is closed, or the client is another process's */
    AIE_INVALID_PARAM = 1006,
    AIE_SA_SERVICE_EXCEPTION = 1100, /* the server ended, or is not there */
    AIE_PLUGIN_LOAD_FAILED = 1201,
    AIE_ENGINE_NOT_EXIST = 1204,
    AIE_SYNC_MSG_TIMEOUT = 1300, /* the deadline passed; the request may still be running */
    AIE_QUEUE_FULL = 1500,
    AIE_ALGORITHM_PROCESS_ERROR = 1700,
    AIE_WORKER_DIED = 1800, /* the request may have run */
    AIE_STATE_LOST = 1801,  /* the request did not run; the next one starts afresh */
    AIE_SUPERSEDED = 1802,
    AIE_CANCELLED = 1803,
    AIE_ACCESS_DENIED = 1804,
    AIE_OWNERSHIP_ERROR = 1805,
    AIE_PROTOCOL_ERROR = 1806
};

/* Why this thread's latest failed call failed. Valid until its next call into the library. */
AIE_API const char *aie_last_error(void);

typedef struct aie_client aie_client;
typedef struct aie_session aie_session;

/* ---- Buffers ---- */

/* A DataInfo: a buffer of a client, a part of one, or with id 0 any memory of yours. */
typedef struct aie_data {
    void *data; /* read-only in a result and in a plugin's input */
    size_t length;
    uint64_t id;                  /* the rest is the library's */
    const struct aie_data *parts; /* the buffers that its encoded values refer to */
    size_t part_count;
} aie_data;

/* Your own memory as an input. It is copied before the call that takes it returns. */
static inline aie_data aie_bytes(const void *data, size_t length)
{
    aie_data bytes = {(void *)(uintptr_t)data, length, 0, NULL, 0};
    return bytes;
}

/* A shared buffer, aligned to 64 bytes and sent without a copy. It may hold earlier data. */
AIE_API int aie_alloc(aie_data *dst, aie_client *client, size_t length);

/* All that lies behind a descriptor, as a read-only buffer. `fd` stays yours, and may be closed.
 * A DMA-BUF, or a memfd with F_SEAL_SHRINK, is sent without a copy. Any other file is copied each
 * time that it is sent. */
AIE_API int aie_attach(aie_data *dst, aie_client *client, int fd);

/* Gives up a buffer. One that is lent is reused only once its loan ends. A zeroed aie_data is
 * fine; freeing twice is AIE_OWNERSHIP_ERROR. */
AIE_API int aie_free(aie_client *client, aie_data *data);

/* A part of `src`, such as one slot of a ring. It needs no freeing of its own. */
AIE_API int aie_view(aie_data *dst, const aie_data *src, size_t offset, size_t length);

/* Whether a worker may still read any of these bytes. A timeout does not end a loan. */
AIE_API bool aie_is_lent(const aie_client *client, const aie_data *data);
AIE_API int aie_wait_returned_sync(aie_client *client, const aie_data *data, double timeout);

/* ---- Tensors and other values ---- */

typedef enum aie_dtype {
    AIE_DTYPE_UNKNOWN,
    AIE_BOOL,
    AIE_INT8,
    AIE_INT16,
    AIE_INT32,
    AIE_INT64,
    AIE_UINT8,
    AIE_UINT16,
    AIE_UINT32,
    AIE_UINT64,
    AIE_FLOAT16,
    AIE_FLOAT32,
    AIE_FLOAT64,
    AIE_COMPLEX64,
    AIE_COMPLEX128,
    AIE_CHARS, /* strings of item_size bytes, padded with zeros */
    AIE_UTF32  /* the same, with four bytes for each character */
} aie_dtype;

typedef struct aie_tensor {
    aie_dtype dtype;
    int rank;
    const int64_t *shape;
    aie_data data;    /* row-major and dense */
    size_t item_size; /* need only be given for AIE_CHARS and AIE_UTF32 */
} aie_tensor;

typedef struct aie_tensors {
    const aie_tensor *items;
    size_t count;
} aie_tensors;

typedef enum aie_kind {
    AIE_NIL,
    AIE_BOOLEAN,
    AIE_INTEGER,
    AIE_REAL,
    AIE_TEXT,   /* UTF-8 in `bytes`; decoded text is followed by a zero */
    AIE_BYTES,  /* in `bytes` */
    AIE_BUFFER, /* in `bytes`; a DataInfo to Python */
    AIE_TENSOR,
    AIE_LIST,
    AIE_MAP /* in `list`, whose items are key, value, key, value and so on */
} aie_kind;

typedef struct aie_list {
    const struct aie_value *items;
    size_t count;
} aie_list;

typedef struct aie_value {
    aie_kind kind;
    union {
        bool boolean;
        int64_t integer;
        double real;
        aie_data bytes;
        aie_tensor tensor;
        aie_list list;
    };
} aie_value;

typedef struct aie_values {
    const aie_value *items;
    size_t count;
    void *memory; /* the library's */
} aie_values;

/* A new buffer with these values. Tensors in shared buffers are referred to, not copied. */
AIE_API int aie_encode(aie_data *dst, aie_client *client, const aie_value *src, size_t count);

/* The same with no client: everything is copied to `dst`, which has exactly the encoded size. */
AIE_API int aie_encoded_size(size_t *size, const aie_value *src, size_t count);
AIE_API int aie_encode_into(void *dst, size_t size, const aie_value *src, size_t count);

/* The values in a buffer. Tensors and bytes point into `src`, so free that last. */
AIE_API int aie_decode(aie_values *dst, const aie_data *src);
AIE_API void aie_values_free(aie_values *values);

/* The value under a text key, or NULL if there is none or `map` is no AIE_MAP. */
AIE_API const aie_value *aie_map_get(const aie_value *map, const char *key);

/* ---- Clients and sessions ---- */

typedef struct aie_death {
    const char *engine; /* whose worker died; NULL if the server did */
    const char *cause;
} aie_death;

typedef struct aie_result {
    uint64_t request;
    void *tag;
    int code;
    const char *error; /* empty on success */
    aie_data output;   /* freed when the callback returns; to keep it, copy it and zero this */
} aie_result;

/* Zero is the default of every field. */
typedef struct aie_client_config {
    const char *dir; /* the service's socket folder; by default $INFERD_DIR or the usual places */
    double timeout;  /* 30 s by default */
    size_t quota;    /* of shared memory; by default 1 GiB or a quarter of the machine's */
    void (*on_service_dead)(const aie_death *death, void *user);
    void *user;
} aie_client_config;

typedef struct aie_session_config {
    const char *engine; /* if NULL, the engine whose plugin declares the next two */
    int64_t algorithm_type;
    int64_t algorithm_version;
    int priority;     /* from -100 to 100 */
    bool latest_only; /* a new request supersedes one that has not started */
    bool no_poll;     /* both sides sleep at once when they wait */
    void (*on_result)(aie_result *result, void *user); /* for requests that do not wait */
    void *user;
} aie_session_config;

/* An option is known by its name, or if that is NULL by its number. */
typedef struct aie_option {
    const char *name;
    int64_t number;
} aie_option;

typedef struct aie_tensor_spec {
    const char *name;
    aie_dtype dtype;
    int rank;             /* -1 if unknown */
    const int64_t *shape; /* -1 for a free dimension */
    double scale;         /* 0 if the tensor is not quantised */
    int64_t zero_point;
} aie_tensor_spec;

typedef struct aie_engine_info {
    const char *plugin;
    int64_t version;
    bool stateless;
    bool asynchronous;
    const aie_tensor_spec *inputs;
    size_t input_count;
    const aie_tensor_spec *outputs;
    size_t output_count;
    const char *backend;
} aie_engine_info;

/* In all of these, a NULL `src` is an empty input and a NULL `dst` drops the output. After a
 * success `dst` is yours to free; after a failure it is zeroed. */

/* The service need not be up: the client connects when it can, and again after every death. */
AIE_API int aie_client_init(aie_client **client, const aie_client_config *config);

/* Opens a session, which works again after any death. `src` and `dst` are the prepare hook's. */
AIE_API int aie_client_prepare_sync(aie_session **session, aie_data *dst, aie_client *client,
                                    const aie_session_config *config, const aie_data *src,
                                    double timeout);

/* The same without waiting. Requests wait for the session, and hear if it cannot be prepared. */
AIE_API int aie_client_prepare(aie_session **session, aie_client *client,
                               const aie_session_config *config, const aie_data *src);

AIE_API int aie_client_process_sync(aie_data *dst, aie_session *session, const aie_data *src,
                                    int64_t operation, double timeout);

/* If this succeeds, on_result is called exactly once, with `tag`. `request` may be NULL. */
AIE_API int aie_client_process(uint64_t *request, aie_session *session, const aie_data *src,
                               int64_t operation, double timeout, void *tag);

/* The same for an answer in chunks. `on_chunk` gets each in order, and then on_result the ending,
 * with no bytes. `timeout` is for each chunk. The plugin runs only a little ahead of `on_chunk`. */
AIE_API int aie_client_stream(uint64_t *request, aie_session *session, const aie_data *src,
                              int64_t operation, double timeout,
                              void (*on_chunk)(aie_result *chunk, void *user), void *tag);

/* Ends a request with AIE_CANCELLED, unless it has ended. None of its chunks comes after this. */
AIE_API int aie_client_cancel(aie_session *session, uint64_t request);

/* An option's last value is set again on every new worker. */
AIE_API int aie_client_set_option_sync(aie_session *session, aie_option option, const aie_data *src,
                                       double timeout);
AIE_API int aie_client_get_option_sync(aie_data *dst, aie_session *session, aie_option option,
                                       const aie_data *src, double timeout);

/* Starts the session's state afresh, after the requests in flight. Its options stay. */
AIE_API int aie_client_reset_sync(aie_session *session, double timeout);

/* Ends streams, lets other requests finish, and runs their callbacks. Whatever the worker answers,
 * the session is gone. Its results stay yours. */
AIE_API int aie_client_release_sync(aie_session *session, const aie_data *src, double timeout);

/* Ends open requests through their callbacks, and frees the client with all its sessions and
 * buffers. Not for use inside a callback. */
AIE_API int aie_client_destroy(aie_client *client);

/* What the latest worker said of itself, or NULL before the first. Valid until the release. */
AIE_API const aie_engine_info *aie_session_info(const aie_session *session);

/* Runs a model on `count` tensors, and waits for its outputs. These are read-only and need no
 * freeing. They last until the session's next aie_infer has succeeded, or until its release. */
AIE_API int aie_infer(aie_tensors *dst, aie_session *session, const aie_tensor *src, size_t count,
                      double timeout);

/* ---- The event loop ---- */

/* Readable whenever aie_client_dispatch has work. It is the same for the client's whole life. */
AIE_API int aie_client_fd(const aie_client *client);

/* Reads what has arrived, keeps deadlines, reconnects, and runs the callbacks that are due. */
AIE_API int aie_client_dispatch(aie_client *client);

/* ---- Operators. `dst` may be a source of the same type, and must not otherwise overlap. ---- */

AIE_API void aie_add(float *dst, const float *src0, const float *src1, size_t count);
AIE_API void aie_mul(float *dst, const float *src0, const float *src1, size_t count);

/* dst += src * scalar */
AIE_API void aie_axpy(float *dst, const float *src, float scalar, size_t count);

/* dst = round(src / scale) + zero_point, saturated. Halves go to even, and NaN gives 0. */
AIE_API void aie_quantize(int8_t *dst, const float *src, float scale, int8_t zero_point,
                          size_t count);

/* dst = (src - zero_point) * scale */
AIE_API void aie_dequantize(float *dst, const int8_t *src, float scale, int8_t zero_point,
                            size_t count);

#ifdef __cplusplus
}
#endif

#endif
