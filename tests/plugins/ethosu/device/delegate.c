/* An external TFLite delegate that takes every operator, and shows what it was given.
 *
 * Its answer, in the first output: the option `mark`; whether the first operator is `ethos-u`;
 * and the first 12 bytes of that operator's first input.
 *
 * With the option `npu`, the address of a function that runs a payload, it follows NXP's delegate
 * instead: it refuses `ethos-u` mixed with other operators, and copies tensors to and from an arena
 * of its own, at the offsets in the model's metadata.
 *
 * No TFLite headers are at hand, so the structures below have only the members that are used, at
 * the places that the ABI gives them.
 */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef struct { int size, data[]; } Integers;
typedef struct { Integers *inputs, *outputs, *unused[2]; void *user_data; } Node;
typedef struct { int type; unsigned char *data; void *a[3]; size_t bytes; void *b[8]; } Tensor;
typedef struct Context Context;

typedef struct Delegate {
    void *data;
    int (*prepare)(Context *, struct Delegate *);
    void *unused[3];
    int64_t flags;
    void *builder;
} Delegate;

typedef struct {
    void *init, *free, *prepare;
    int (*invoke)(Context *, Node *);
    void *profiling;
    int32_t builtin_code;
    const char *custom_name;
    int version;
    void *unused[3];
} Registration;

struct Context {
    size_t tensor_count;
    int (*plan)(Context *, Integers **);
    Tensor *tensors;
    void *unused[4];
    int (*node)(Context *, int, Node **, Registration **);
    int (*replace)(Context *, Registration, const Integers *, Delegate *);
    void *more[13];
    int (*metadata)(const Context *, const char *, const int32_t **, size_t *);
};

static void (*npu)(const void *payload, size_t, const void *constants, size_t, void *arena, size_t);

static unsigned char answer[14];

static int invoke(Context *context, Node *node)
{
    memcpy(context->tensors[node->outputs->data[0]].data, answer, sizeof answer);
    return 0;
}

/* The inputs and outputs of the operator, in their own order. */
static Node operator;

static void *remember(Context *context, const char *parameters, size_t length)
{
    return memcpy(malloc(sizeof operator), &operator, sizeof operator);
}

static void forget(Context *context, void *node)
{
    free(node);
}

static int invoke_npu(Context *context, Node *own)
{
    Node *node = own->user_data;
    const int32_t *plan;
    size_t size;
    if (context->metadata(context, "OfflineMemoryAllocation", &plan, &size))
        return 1;
    Tensor *tensors = context->tensors;
    const int *in = node->inputs->data, *out = node->outputs->data;
    Tensor *payload = &tensors[in[0]], *constants = &tensors[in[1]];
    unsigned char *arena = calloc(1, size = tensors[in[2]].bytes);
    for (int at = 4; at < node->inputs->size; at++)
        memcpy(arena + plan[3 + in[at]], tensors[in[at]].data, tensors[in[at]].bytes);
    npu(payload->data, payload->bytes, constants->data, constants->bytes, arena, size);
    for (int at = 0; at < node->outputs->size; at++)
        memcpy(tensors[out[at]].data, arena + plan[3 + out[at]], tensors[out[at]].bytes);
    free(arena);
    return 0;
}

static int prepare(Context *context, Delegate *delegate)
{
    Integers *plan;
    Node *first;
    Registration *kind, own = {.invoke = invoke, .custom_name = "test", .version = 1};
    if (context->plan(context, &plan) || context->node(context, plan->data[0], &first, &kind))
        return 1;
    answer[1] = kind->custom_name && !strcmp(kind->custom_name, "ethos-u");
    if (npu) {
        if (!answer[1] || plan->size > 1)
            return 1;
        operator = *first;
        own.init = remember, own.free = forget, own.invoke = invoke_npu;
    }
    if (answer[1]) {
        memcpy(answer + 2, context->tensors[first->inputs->data[0]].data, 12);
        for (int at = 2; at < 4; at++) /* the scratch tensors: TFLite runs nothing without data */
            context->tensors[first->inputs->data[at]].data = answer;
    }
    return context->replace(context, own, plan, delegate);
}

Delegate *tflite_plugin_create_delegate(char **keys, char **values, size_t count,
                                        void (*complain)(const char *))
{
    memset(answer, 0, sizeof answer);
    npu = NULL;
    for (size_t at = 0; at < count; at++) {
        if (!strcmp(keys[at], "npu")) {
            npu = (void *)strtoull(values[at], NULL, 10);
            continue;
        }
        if (strcmp(keys[at], "mark")) {
            complain("the only option is mark");
            return NULL;
        }
        answer[0] = atoi(values[at]);
    }
    Delegate *delegate = calloc(1, sizeof *delegate);
    delegate->prepare = prepare;
    delegate->flags = 1; /* dynamic tensors: or TFLite prepares `ethos-u` itself first, and fails */
    return delegate;
}

void tflite_plugin_destroy_delegate(Delegate *delegate)
{
    free(delegate);
}
