/* Plugins in C: a shared object in `plugin_path` that ends with PLUGIN_INTERFACE_IMPL.
 *
 * A worker loads one plugin and calls every hook on one thread, so static variables are the
 * plugin's instance. A hook returns AIE_SUCCESS, or a code that fails that one call.
 *
 * This header needs no library. The codec and the operators of aie.h need libaie.
 */
#ifndef AIE_PLUGIN_H
#define AIE_PLUGIN_H

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "aie.h"

#ifdef __cplusplus
#define AIE_EXPORT extern "C" AIE_API
extern "C" {
#else
#define AIE_EXPORT AIE_API
#endif

/* A worker loads only its own version. Within one, aie_plugin and aie_host grow at their ends. */
#define AIE_PLUGIN_API "1.0"

/* What `load` is told. It stays valid for the worker's life. */
typedef struct aie_context {
    const char *engine;
    aie_data options;  /* the engine's `options` table, encoded as one AIE_MAP */
    const char *model; /* a path to read the model from, or NULL */
    const char *device;
    const char *folder;      /* where relative paths in the configuration start */
    const char *cache_dir;   /* or NULL */
    const char *service_dir; /* for a plugin that is itself a client of another engine */
    int threads;
} aie_context;

/* One client's session. `uid` and `pid` come from the kernel. */
typedef struct aie_plugin_session {
    uint64_t id;
    int64_t uid;
    int64_t pid;
    void *state; /* the plugin's own; NULL at first */
} aie_plugin_session;

/* Borrowed until the answer. To keep the input, copy it. */
typedef struct aie_request {
    aie_data msg;
    aie_plugin_session *session;
    uint64_t id;       /* in the process hooks */
    int64_t operation; /* in the process hooks */
    aie_option option; /* in the option hooks */
} aie_request;

/* An answer in the making. The aie_response_ functions fill it in. */
typedef struct aie_response {
    void *data;    /* from aie_response_alloc */
    size_t length; /* which the plugin may lower */
    const struct aie_host *host;
    char error[512];
} aie_response;

struct aie_host {
    int (*alloc)(aie_response *response, size_t length);
    int (*add_tensor)(aie_data *dst, aie_response *response, const aie_tensor *form);
    void (*send)(aie_response *response, int code);
    bool (*cancelled)(const aie_response *response);
};

/* One stream, from its first chunk until `stream_close`. */
typedef struct aie_plugin_stream {
    uint64_t index; /* of the chunk that is asked for, from 0 */
    void *state;    /* the plugin's own; NULL at first */
    bool ended;     /* set it instead of making a chunk */
} aie_plugin_stream;

/* Define sync_process or async_process, stream_process, or both kinds.
 * Zero is the default of every other field. */
typedef struct aie_plugin {
    int64_t version;
    int64_t algorithm_type;
    const char *summary; /* for `inferd plugins` */

    /* `load` may still change these. */
    bool stateless;  /* no answer depends on an earlier request, so one may be sent again */
    int concurrency; /* the most requests that `async_process` holds at once; 1024 by default */
    const aie_tensor_spec *inputs;
    size_t input_count;
    const aie_tensor_spec *outputs;
    size_t output_count;

    int (*load)(aie_response *response, const aie_context *context);
    void (*unload)(void);
    int (*prepare)(aie_response *response, const aie_request *request);
    /* For every session that was prepared, also one whose client died. */
    int (*release)(aie_response *response, const aie_request *request, bool is_full_unload);
    int (*sync_process)(aie_response *response, const aie_request *request);
    /* Returns AIE_SUCCESS to take the request, and answers later with aie_response_send. */
    int (*async_process)(aie_response *response, const aie_request *request);
    int (*set_option)(aie_response *response, const aie_request *request);
    int (*get_option)(aie_response *response, const aie_request *request);
    /* Starts the session's state afresh, and keeps its options. A stateless plugin needs none. */
    int (*reset)(aie_response *response, const aie_request *request);
    /* Makes one chunk, and is called again for the next. Other hooks may run in between. */
    int (*stream_process)(aie_response *response, const aie_request *request,
                          aie_plugin_stream *stream);
    /* Once for each stream that has begun, whether it has ended, failed or been cancelled. */
    void (*stream_close)(const aie_request *request, aie_plugin_stream *stream);
    int max_streams; /* the most that run at once; 1 by default, and `load` may change it */
} aie_plugin;

/* Exports an aie_plugin under a name, which is an ASCII literal. Workers find the label in the
 * file, and so load no shared object but their own. Its form is the same in every API version. */
#define PLUGIN_INTERFACE_IMPL(name, plugin)                                                        \
    AIE_EXPORT size_t PLUGIN_INTERFACE_SIZE(void)                                                  \
    {                                                                                              \
        return sizeof(aie_plugin);                                                                 \
    }                                                                                              \
    AIE_EXPORT const aie_plugin *PLUGIN_INTERFACE(const char **label)                              \
    {                                                                                              \
        *label = AIE_PLUGIN_API " inferd-plugin:" name;                                            \
        return &(plugin);                                                                          \
    }                                                                                              \
    AIE_EXPORT const aie_plugin *PLUGIN_INTERFACE(const char **label)

AIE_EXPORT const aie_plugin *PLUGIN_INTERFACE(const char **label);
AIE_EXPORT size_t PLUGIN_INTERFACE_SIZE(void);

/* Sets the text that the caller reads, and returns `code`. */
__attribute__((format(printf, 3, 4))) static inline int
aie_response_fail(aie_response *response, int code, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(response->error, sizeof response->error, format, arguments);
    va_end(arguments);
    return code;
}

/* Makes the result a buffer at `response->data`, aligned to 64 bytes, for the plugin to fill. */
static inline int aie_response_alloc(aie_response *response, size_t length)
{
    return response->host->alloc(response, length);
}

/* Makes the result a copy of some bytes. */
static inline int aie_response_copy(aie_response *response, const void *src, size_t length)
{
    int code = aie_response_alloc(response, length);
    if (!code && length)
        memcpy(response->data, src, length);
    return code;
}

/* Makes the result encoded values, which are copied. It needs libaie. */
static inline int aie_response_encode(aie_response *response, const aie_value *src, size_t count)
{
    size_t size;
    int code = aie_encoded_size(&size, src, count);
    if (code)
        return aie_response_fail(response, code, "%s", aie_last_error());
    code = aie_response_alloc(response, size);
    return code ? code : aie_encode_into(response->data, size, src, count);
}

/* Instead of those three: adds a tensor with the type and shape of `form` to the result, for the
 * plugin to fill at `dst`. The client gets the tensors in this order, as encoded values. */
static inline int aie_response_add_tensor(aie_data *dst, aie_response *response,
                                          const aie_tensor *form)
{
    return response->host->add_tensor(dst, response, form);
}

/* True once nobody waits for this answer, which may then be anything. Any thread may ask. */
static inline bool aie_response_cancelled(const aie_response *response)
{
    return response->host->cancelled(response);
}

/* Answers what `async_process` took: once, from any thread. The request and the response go. */
static inline void aie_response_send(aie_response *response, int code)
{
    response->host->send(response, code);
}

#ifdef __cplusplus
}
#endif

#endif
