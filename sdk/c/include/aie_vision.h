/* A camera's frames for the vision plugins, and what `object-detection` finds in them.
 *
 * The rules of aie.h hold here too. aie_detect waits; the other functions do not.
 */
#ifndef AIE_VISION_H
#define AIE_VISION_H

#include "aie.h"

#ifdef __cplusplus
extern "C" {
#endif

/* In the pixels of the whole frame. */
typedef struct aie_box {
    double left, top, right, bottom;
} aie_box;

/* Raw pixels of 8 bits, like Python's Frame. Zero is the default of each field after `height`. */
typedef struct aie_frame {
    aie_data data;      /* a shared or attached buffer is sent without a copy */
    const char *format; /* such as "nv12", "i420", "yuyv", "rgb" or "bgrx" */
    int width, height;
    size_t stride;      /* bytes from one row to the next; by default rows have no padding */
    size_t uv_offset;   /* where the colours start; by default stride * height */
    size_t uv_stride;   /* by default `stride`, and half of it for "i420" */
    size_t v_offset;    /* where the last plane of "i420" starts; by default after U */
    const char *matrix; /* "bt601", "bt709" or "bt2020"; by default the usual one for its size */
    bool full_range;    /* black and white are 0 and 255, and not 16 and 235 */
    aie_box roi;        /* the model sees nothing else; by default the whole frame */
} aie_frame;

typedef struct aie_detection {
    const char *label;
    double score;
    int64_t class_id;
    aie_box box;
} aie_detection;

/* The best comes first. They are yours until aie_detections_free, and outlive the client. */
typedef struct aie_detections {
    aie_detection *items;
    size_t count;
} aie_detections;

/* Finds the things in a frame, with a session of an engine that runs `object-detection`. After a
 * failure `dst` is zeroed. */
AIE_API int aie_detect(aie_detections *dst, aie_session *session, const aie_frame *frame,
                       double timeout);

/* Zeroed or freed detections are fine. */
AIE_API void aie_detections_free(aie_detections *detections);

/* The two halves of aie_detect, to go around aie_client_process. The first makes a request for any
 * vision plugin. `question` is NULL, or an AIE_MAP of further keywords such as "threshold". */
AIE_API int aie_encode_frame(aie_data *dst, aie_client *client, const aie_frame *frame,
                             const aie_value *question);
AIE_API int aie_decode_detections(aie_detections *dst, const aie_data *src);

#ifdef __cplusplus
}
#endif

#endif
