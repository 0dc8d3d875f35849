/* Every hook, in a plugin that needs no library. -DLATER makes it asynchronous. */
#define _POSIX_C_SOURCE 200809L

#include <aie_plugin.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>

enum { ECHO, CRASH, FAIL, PLACES, SHORTEN, OVERRUN, HUGE, TENSORS, BAD_TENSOR, MIX, REFUSE };

static const aie_context *context;
static char released[256];
static aie_tensor_spec specs[] = {{"x", AIE_INT8, 2, (int64_t[]){-1, 4}, 0.5, -3},
                                  {"y", AIE_FLOAT32, -1, NULL, 0, 0}};
static aie_plugin plugin;

#define SAY(...)                                                                                   \
    (aie_response_alloc(response, 2048),                                                           \
     response->length = (size_t)snprintf(response->data, 2048, __VA_ARGS__), AIE_SUCCESS)
#define MSG (int)request->msg.length, (const char *)request->msg.data

static int load(aie_response *response, const aie_context *given)
{
    context = given;
    plugin.outputs = specs + 1;
    plugin.output_count = 1;
    if (!strcmp(context->engine, "unwilling"))
        return aie_response_fail(response, AIE_FAILURE, "no licence for %s", context->device);
    return AIE_SUCCESS;
}

static void unload(void)
{
    char path[4096];
    snprintf(path, sizeof path, "%s/%s.unloaded", context->folder, context->engine);
    fclose(fopen(path, "w"));
}

static int prepare(aie_response *response, const aie_request *request)
{
    aie_plugin_session *session = request->session;
    if (session->state || !(session->state = calloc(1, 256)))
        return AIE_FAILURE;
    return SAY("%.*s %" PRId64 " %" PRId64, MSG, session->uid, session->pid);
}

static int release(aie_response *response, const aie_request *request, bool is_full_unload)
{
    (void)response;
    snprintf(released, sizeof released, "%.100s %.*s %d", (char *)request->session->state, MSG,
             is_full_unload);
    free(request->session->state);
    return AIE_SUCCESS;
}

static int reset(aie_response *response, const aie_request *request)
{
    (void)response;
    strcpy(request->session->state, "afresh");
    return AIE_SUCCESS;
}

static int set_option(aie_response *response, const aie_request *request)
{
    (void)response;
    aie_option option = request->option;
    snprintf(request->session->state, 256, "%s/%" PRId64 "=%.*s", option.name ? option.name : "",
             option.number, MSG);
    return AIE_SUCCESS;
}

static int add_tensors(aie_response *response)
{
    aie_data numbers, text, none;
    aie_tensor forms[] = {{.dtype = AIE_INT16, .rank = 2, .shape = (int64_t[]){2, 5000}},
                          {.dtype = AIE_CHARS, .item_size = 3},
                          {.dtype = AIE_UTF32, .rank = 1, .shape = (int64_t[]){0}, .item_size = 8}};
    if (aie_response_add_tensor(&numbers, response, &forms[0]) ||
        aie_response_add_tensor(&text, response, &forms[1]) ||
        aie_response_add_tensor(&none, response, &forms[2]))
        return AIE_FAILURE;
    for (size_t i = 0; i < numbers.length / 2; i++)
        ((int16_t *)numbers.data)[i] = (int16_t)i;
    memcpy(text.data, "abc", text.length);
    return AIE_SUCCESS;
}

static int get_option(aie_response *response, const aie_request *request)
{
    const char *name = request->option.name;
    if (!name)
        return SAY("%s", request->option.number ? released : (char *)request->session->state);
    if (!strcmp(name, "tensors"))
        return add_tensors(response);
    if (!strcmp(name, "options"))
        return aie_response_copy(response, context->options.data, context->options.length);
    char model[16] = "none";
    FILE *file = context->model ? fopen(context->model, "r") : NULL;
    if (file && fgets(model, sizeof model, file))
        fclose(file);
    return SAY("%s\n%s\n%s\n%s\n%s\n%s\n%d", context->engine, model, context->device,
               context->folder, context->cache_dir ? context->cache_dir : "none",
               context->service_dir, context->threads);
}

/* What is mapped at an address. */
static const char *place(char *line, int size, const void *address)
{
    FILE *maps = fopen("/proc/self/maps", "r");
    uintptr_t start, end;
    while (fgets(line, size, maps) && sscanf(line, "%" SCNxPTR "-%" SCNxPTR, &start, &end) == 2)
        if (start <= (uintptr_t)address && (uintptr_t)address < end)
            break;
    fclose(maps);
    return strstr(line, "memfd:inferd") ? "shared" : "private";
}

static int process(aie_response *response, const aie_request *request)
{
    const aie_data *msg = &request->msg;
    static int *volatile nowhere;
    char line[512];
    switch (request->operation) {
    case CRASH:
        return *nowhere;
    case FAIL:
        aie_response_alloc(response, 100000);
        return aie_response_fail(response, *(const int *)msg->data, "%s", (char *)msg->data + 4);
    case PLACES:
        aie_response_alloc(response, 100000);
        response->length = (size_t)sprintf(
            response->data, "%s %s %zu %d",
            place(line, sizeof line, msg->part_count ? msg->parts->data : msg->data),
            place(line, sizeof line, response->data), msg->part_count ? msg->parts->length : 0,
            (int)((uintptr_t)msg->data % 64));
        return AIE_SUCCESS;
    case SHORTEN:
    case OVERRUN:
        aie_response_copy(response, msg->data, msg->length);
        response->length = request->operation == SHORTEN ? msg->length / 2 : msg->length + 1;
        return AIE_SUCCESS;
    case HUGE:
        return aie_response_alloc(response, SIZE_MAX);
    case TENSORS:
        return add_tensors(response);
    case BAD_TENSOR:
        return aie_response_add_tensor(&(aie_data){0}, response, &(aie_tensor){.rank = 1});
    case MIX:
        return add_tensors(response) || aie_response_alloc(response, 1);
    default:
        return aie_response_copy(response, msg->data, msg->length);
    }
}

#ifdef LATER
struct job {
    aie_response *response;
    const aie_request *request;
};

static void *work(void *argument)
{
    struct job job = *(struct job *)argument;
    free(argument);
    aie_response_send(job.response, process(job.response, job.request));
    return NULL;
}

static int start(aie_response *response, const aie_request *request)
{
    if (request->operation == REFUSE)
        return aie_response_fail(response, 42, "not taken");
    pthread_t thread;
    struct job *job = malloc(sizeof *job);
    *job = (struct job){response, request};
    if (!request->msg.length) {
        work(job);
        return AIE_SUCCESS;
    }
    return pthread_create(&thread, NULL, work, job) || pthread_detach(thread);
}
#endif

static aie_plugin plugin = {
    .version = 4,
    .algorithm_type = 55,
    .summary = "A sample.",
    .stateless = true,
    .inputs = specs,
    .input_count = 1,
    .load = load,
    .unload = unload,
    .prepare = prepare,
    .release = release,
    .set_option = set_option,
    .get_option = get_option,
    .reset = reset,
#ifdef LATER
    .concurrency = 1,
    .async_process = start,
#else
    .sync_process = process,
#endif
};

PLUGIN_INTERFACE_IMPL(NAME, plugin);
