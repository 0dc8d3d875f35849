/* The text of the latest error, one for each thread. */
#ifndef AIE_ERROR_H
#define AIE_ERROR_H

#include "aie.h"

enum { MAX_ERROR = 4096 };

/* Sets the text and returns `code`. The old text may be among the arguments. */
__attribute__((format(printf, 2, 3))) int aie__fail(int code, const char *format, ...);
int aie__no_memory(void);
int aie__missing(const char *parameter);

#define TRY(expression)                                                                            \
    do {                                                                                           \
        int code_ = (expression);                                                                  \
        if (code_)                                                                                 \
            return code_;                                                                          \
    } while (0)

#define REQUIRE(parameter)                                                                         \
    do {                                                                                           \
        if (!(parameter))                                                                          \
            return aie__missing(#parameter);                                                       \
    } while (0)

#endif
