/* An external TFLite delegate that takes every operator, and shows what it was given.
 *
 * Its answer, in the first output: the option `mark`; whether the first operator is `ethos-u`;
 * and the first 12 bytes of that operator's first input. No TFLite headers are at hand, so the
 * structures below have only the members that are used, at the places that the ABI gives them.
 */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef struct { int size, data[]; } Integers;
typedef struct { Integers *inputs, *outputs; } Node;
typedef struct { int type; unsigned char *data; void *unused[12]; } Tensor;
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
};

static unsigned char answer[14];

static int invoke(Context *context, Node *node)
{
    memcpy(context->tensors[node->outputs->data[0]].data, answer, sizeof answer);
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
    for (size_t at = 0; at < count; at++) {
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
