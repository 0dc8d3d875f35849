/* The codec and the operators, which need no service. */
#include "check.h"

static void *take(size_t size)
{
    void *bytes = malloc(size);
    CHECK(fread(bytes, 1, size, stdin) == size);
    return bytes;
}

/* Decodes and encodes each record, which follows its length. A refusal is a negative length. */
CASE(recode)
{
    for (int32_t length; fread(&length, sizeof length, 1, stdin);) {
        aie_data src = aie_bytes(take(length), length);
        aie_values values;
        size_t size;
        char *bytes = NULL;
        bool refused =
            aie_decode(&values, &src) || aie_encoded_size(&size, values.items, values.count);
        if (!refused)
            OK(aie_encode_into(bytes = malloc(size), size, values.items, values.count));
        size = refused ? strlen(aie_last_error()) : size;
        fwrite(&(int32_t){refused ? -(int32_t)size : (int32_t)size}, sizeof length, 1, stdout);
        fwrite(refused ? aie_last_error() : bytes, 1, size, stdout);
        aie_values_free(&values);
        free(bytes);
        free(src.data);
    }
}

CASE(bad_values)
{
    size_t size;
    char bytes[64] = "\xff";
    aie_value value;
#define REFUSED(code, words, ...)                                                                  \
    FAILS(code, words, (value = (aie_value){__VA_ARGS__}, aie_encoded_size(&size, &value, 1)))
#define TENSOR(...) AIE_TENSOR, .tensor = {.data = aie_bytes(bytes, 8), __VA_ARGS__}
    REFUSED(1006, "takes 4 bytes, not 8", TENSOR(.dtype = AIE_FLOAT32));
    REFUSED(1006, "not an aie_dtype", TENSOR(.dtype = 99));
    REFUSED(1006, "rank", TENSOR(.dtype = AIE_INT8, .rank = 33));
    REFUSED(1002, "shape", TENSOR(.dtype = AIE_INT8, .rank = 1));
    REFUSED(1006, "negative", TENSOR(.dtype = AIE_INT8, .rank = 1, .shape = (int64_t[]){-8}));
    REFUSED(1006, "larger", TENSOR(.dtype = AIE_INT64, .rank = 1, .shape = (int64_t[]){INT64_MAX}));
    REFUSED(1006, "item_size", TENSOR(.dtype = AIE_UTF32, .item_size = 6));
    REFUSED(1006, "UTF-8", AIE_TEXT, .bytes = aie_bytes(bytes, 1));
    REFUSED(1006, "no value", AIE_MAP, .list = {&value, 1});
    REFUSED(1006, "nested", AIE_LIST, .list = {&value, 1});
    REFUSED(1006, "not an aie_kind", .kind = 99);
    FAILS(1006, "take 9 bytes", aie_encode_into(bytes, sizeof bytes, NULL, 0));
}

/* Reads a, b and q, and writes a + b, a * b, a + b * scale, q made real and a quantised. */
CASE(operators)
{
    size_t count = strtoul(arguments[0], NULL, 10), size = count * sizeof(float);
    float scale = strtof(arguments[1], NULL), *a = take(size), *b = take(size), *dst = malloc(size);
    int8_t zero_point = (int8_t)atoi(arguments[2]), *q = take(count);
    aie_add(dst, a, b, count);
    fwrite(dst, 1, size, stdout);
    aie_mul(memcpy(dst, a, size), dst, b, count);
    fwrite(dst, 1, size, stdout);
    aie_axpy(memcpy(dst, a, size), b, scale, count);
    fwrite(dst, 1, size, stdout);
    aie_dequantize(dst, q, scale, zero_point, count);
    fwrite(dst, 1, size, stdout);
    aie_quantize(q, a, scale, zero_point, count);
    fwrite(q, 1, count, stdout);
    free(a), free(b), free(dst), free(q);
}
