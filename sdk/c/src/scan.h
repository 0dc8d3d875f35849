/* Taking MessagePack apart, for messages and for the codec. */
#ifndef AIE_SCAN_H
#define AIE_SCAN_H

#include <msgpack.h>

#include "aie.h"

/* Memory for `count` items that lives as long as the zone, aligned for any type. */
void *aie__zone_alloc(msgpack_zone *zone, size_t count, size_t size);

/* A copy that ends in a zero. */
char *aie__zone_text(msgpack_zone *zone, const char *text, size_t length);

/* Whether the bytes are exactly one object. It points into them and into the zone. */
bool aie__unpack(msgpack_object *dst, msgpack_zone *zone, const void *bytes, size_t size);

/* Reads the first items of an array, one for each letter, and says whether they all fit:
 *     u uint64_t    i int64_t    b bool    s const char *, copied to the zone
 *     a msgpack_object_array    o msgpack_object    - skipped
 */
bool aie__scan(msgpack_zone *zone, msgpack_object array, const char *letters, ...);

bool aie__integer(int64_t *dst, msgpack_object object);
bool aie__real(double *dst, msgpack_object object);

/* The number of characters, or SIZE_MAX if this is not UTF-8. */
size_t aie__characters(const char *text, size_t length);

#endif
