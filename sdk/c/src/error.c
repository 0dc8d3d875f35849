#include "error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char last_error[MAX_ERROR];

const char *aie_last_error(void)
{
    return last_error;
}

int aie__fail(int code, const char *format, ...)
{
    char text[MAX_ERROR];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    strcpy(last_error, text);
    return code;
}

int aie__no_memory(void)
{
    return aie__fail(AIE_OUT_OF_MEMORY, "this process is out of memory");
}

int aie__missing(const char *parameter)
{
    return aie__fail(AIE_NULL_PARAM, "`%s` is NULL", parameter);
}
