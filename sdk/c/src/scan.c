#include "scan.h"

#include <stdalign.h>
#include <stdarg.h>

void *aie__zone_alloc(msgpack_zone *zone, size_t count, size_t size)
{
    const size_t alignment = alignof(max_align_t);
    if (count > SIZE_MAX / 2 / size)
        return NULL;
    char *memory = msgpack_zone_malloc_no_align(zone, count * size + alignment);
    return memory ? memory + -(uintptr_t)memory % alignment : NULL;
}

char *aie__zone_text(msgpack_zone *zone, const char *text, size_t length)
{
    char *copy = msgpack_zone_malloc_no_align(zone, length + 1);
    if (copy) {
        if (length)
            memcpy(copy, text, length);
        copy[length] = 0;
    }
    return copy;
}

bool aie__unpack(msgpack_object *dst, msgpack_zone *zone, const void *bytes, size_t size)
{
    return msgpack_unpack(bytes, size, NULL, zone, dst) == MSGPACK_UNPACK_SUCCESS;
}

bool aie__integer(int64_t *dst, msgpack_object object)
{
    bool fits = object.type == MSGPACK_OBJECT_NEGATIVE_INTEGER ||
                (object.type == MSGPACK_OBJECT_POSITIVE_INTEGER && object.via.u64 <= INT64_MAX);
    *dst = fits ? object.via.i64 : 0;
    return fits;
}

bool aie__real(double *dst, msgpack_object object)
{
    int64_t whole;
    bool is_float = object.type == MSGPACK_OBJECT_FLOAT64 || object.type == MSGPACK_OBJECT_FLOAT32;
    bool is_whole = aie__integer(&whole, object);
    *dst = is_float ? object.via.f64 : (double)whole;
    return is_float || is_whole;
}

static bool scan_item(msgpack_zone *zone, msgpack_object item, char letter, va_list *outputs)
{
    switch (letter) {
    case 'u':
        *va_arg(*outputs, uint64_t *) = item.via.u64;
        return item.type == MSGPACK_OBJECT_POSITIVE_INTEGER;
    case 'i':
        return aie__integer(va_arg(*outputs, int64_t *), item);
    case 'b':
        *va_arg(*outputs, bool *) = item.type == MSGPACK_OBJECT_BOOLEAN && item.via.boolean;
        return item.type == MSGPACK_OBJECT_BOOLEAN;
    case 's':
        return item.type == MSGPACK_OBJECT_STR &&
               (*va_arg(*outputs, const char **) =
                    aie__zone_text(zone, item.via.str.ptr, item.via.str.size));
    case 'a':
        *va_arg(*outputs, msgpack_object_array *) = item.via.array;
        return item.type == MSGPACK_OBJECT_ARRAY;
    case 'o':
        *va_arg(*outputs, msgpack_object *) = item;
        return true;
    default:
        return true;
    }
}

bool aie__scan(msgpack_zone *zone, msgpack_object array, const char *letters, ...)
{
    bool fits = array.type == MSGPACK_OBJECT_ARRAY && array.via.array.size >= strlen(letters);
    va_list outputs;
    va_start(outputs, letters);
    for (size_t i = 0; fits && letters[i]; i++)
        fits = scan_item(zone, array.via.array.ptr[i], letters[i], &outputs);
    va_end(outputs);
    return fits;
}

size_t aie__characters(const char *text, size_t length)
{
    static const uint32_t least[] = {0, 0x80, 0x800, 0x10000};
    size_t count = 0;
    for (size_t at = 0; at < length; count++) {
        unsigned first = (unsigned char)text[at++];
        if (first < 0x80)
            continue;
        size_t more = first >= 0xf0 ? 3 : first >= 0xe0 ? 2 : 1;
        if (first < 0xc0 || first > 0xf4 || more > length - at)
            return SIZE_MAX;
        uint32_t point = first & (0x3fu >> more);
        for (size_t end = at + more; at < end; at++) {
            if ((text[at] & 0xc0) != 0x80)
                return SIZE_MAX;
            point = point << 6 | (text[at] & 0x3fu);
        }
        if (point < least[more] || point > 0x10ffff || (point >= 0xd800 && point < 0xe000))
            return SIZE_MAX;
    }
    return count;
}
