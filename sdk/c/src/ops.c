/* Loops without branches or calls, which compilers turn into vector code. */
#include "aie.h"

void aie_add(float *dst, const float *src0, const float *src1, size_t count)
{
#pragma omp simd
    for (size_t i = 0; i < count; i++)
        dst[i] = src0[i] + src1[i];
}

void aie_mul(float *dst, const float *src0, const float *src1, size_t count)
{
#pragma omp simd
    for (size_t i = 0; i < count; i++)
        dst[i] = src0[i] * src1[i];
}

void aie_axpy(float *dst, const float *src, float scalar, size_t count)
{
#pragma omp simd
    for (size_t i = 0; i < count; i++)
        dst[i] += src[i] * scalar;
}

void aie_quantize(int8_t *dst, const float *src, float scale, int8_t zero_point, size_t count)
{
    const float low = (float)(INT8_MIN - zero_point), high = (float)(INT8_MAX - zero_point);
    const float whole = 0x1.8p23f; /* a sum this large has no fraction, so adding it rounds */
#pragma omp simd
    for (size_t i = 0; i < count; i++) {
        float steps = src[i] / scale;
        steps = steps == steps ? steps : (float)-zero_point;
        steps = steps > low ? steps : low;
        steps = steps < high ? steps : high;
        float shifted = steps + whole;
        dst[i] = (int8_t)((int)(shifted - whole) + zero_point);
    }
}

void aie_dequantize(float *dst, const int8_t *src, float scale, int8_t zero_point, size_t count)
{
#pragma omp simd
    for (size_t i = 0; i < count; i++)
        dst[i] = (float)(src[i] - zero_point) * scale;
}
