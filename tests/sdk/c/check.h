/* Assertions, and a main that runs the case that its first argument names. */
#define _GNU_SOURCE

#include <aie.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: not so: %s\nlatest error: %s\n", __FILE__, __LINE__,           \
                    #condition, aie_last_error());                                                 \
            _Exit(1);                                                                              \
        }                                                                                          \
    } while (0)

#define OK(call) CHECK((call) == AIE_SUCCESS)
#define FAILS(code, words, call) CHECK((call) == (code) && strstr(aie_last_error(), words))
#define COUNT(array) (sizeof(array) / sizeof *(array))

static struct {
    const char *name;
    void (*run)(void);
} cases[64];
static size_t case_count;
static char **arguments;

#define CASE(name_)                                                                                \
    static void name_(void);                                                                       \
    __attribute__((constructor)) static void add_##name_(void)                                     \
    {                                                                                              \
        cases[case_count].name = #name_;                                                           \
        cases[case_count++].run = name_;                                                           \
    }                                                                                              \
    static void name_(void)

int main(int argc, char **argv)
{
    arguments = argv + 2;
    for (size_t i = 0; argc > 1 && i < case_count; i++) {
        if (!strcmp(cases[i].name, argv[1])) {
            cases[i].run();
            return 0;
        }
    }
    return 2;
}
