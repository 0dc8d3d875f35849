/* What the files of the GStreamer element share.
 *
 * The streaming thread offers each frame to the caller, whose own thread alone uses libaie. That
 * thread sends one frame at a time, and makes a result of the answer. The streaming thread either
 * waits for that result, or goes on at once with the newest one that there is.
 *
 * Nothing here knows a task. The plugin answers with a map, which is printed as JSON, and whose
 * items become metadata by the keys that they have.
 */
#ifndef INFERD_H
#define INFERD_H

#include <aie_vision.h>
#include <gst/video/video.h>

/* A frame on its way to the worker. */
typedef struct {
    GstBuffer *buffer; /* NULL once the worker has a copy */
    GstVideoInfo info;
    guint64 number;
    GstClockTime timestamp, stream_time, running_time;
    gint64 arrival; /* by g_get_monotonic_time */
} InferdFrame;

/* formats.c */

GstCaps *inferd_caps_new(void);
gboolean inferd_caps_parse(GstVideoInfo *dst, const GstCaps *caps);

/* Gives the format, size and colorimetry of a frame, and leaves its layout open. */
aie_frame inferd_describe(const GstVideoInfo *info);

/* allocator.c */

GstAllocator *inferd_allocator_new(void);

/* Frees the spare memory, and drops the reference. What is in use is freed when its use ends. */
void inferd_allocator_close(GstAllocator *allocator);

/* Amends downstream's answer to an allocation query. The element will keep `held` buffers. */
void inferd_propose(GstQuery *query, GstAllocator *allocator, guint held);

/* frames.c */

/* The descriptors that a client has attached, each for as long as its GstMemory lives. */
typedef struct {
    aie_client *client;
    GArray *items;
} InferdAttachments;

void inferd_attachments_init(InferdAttachments *attachments);
void inferd_attachments_sweep(InferdAttachments *attachments);
void inferd_attachments_clear(InferdAttachments *attachments);

/* Makes the request for a frame. A failure gives a code of aie.h, and sets `error`. */
int inferd_frame_encode(aie_data *dst, const char **error, InferdAttachments *attachments,
                        InferdFrame *frame, const aie_value *question);

/* caller.c */

typedef struct InferdCaller InferdCaller;

typedef struct {
    int code;
    const char *error;
    gboolean no_service; /* the whole timeout passed without one */
    const aie_data *output;
} InferdOutcome;

typedef struct {
    const char *dir, *engine;
    int priority;
    double timeout;
    const GstStructure *options;
    /* It runs on the caller's thread, once for each frame that was not replaced by a newer one. */
    void (*on_outcome)(const InferdFrame *frame, const InferdOutcome *outcome, gpointer user);
    gpointer user;
} InferdCallerConfig;

/* The service need not be up. A failure gives NULL, and a text for g_free in `error`. */
InferdCaller *inferd_caller_new(const InferdCallerConfig *config, char **error);
void inferd_caller_free(InferdCaller *caller);

/* Takes a reference to the buffer. The frame replaces any that has not been sent yet. */
void inferd_caller_offer(InferdCaller *caller, const InferdFrame *frame);

/* Waits until no frame is open, or until that monotonic time. FALSE means that it is flushing. */
gboolean inferd_caller_wait(InferdCaller *caller, gint64 until);
void inferd_caller_set_flushing(InferdCaller *caller, gboolean flushing);

/* values.c */

/* Makes a map that points into `structure`, and into blocks that it adds to `memory`. It returns
 * the name of a field that no value can stand for, or NULL. */
const char *inferd_map_of(aie_value *dst, const GstStructure *structure, GPtrArray *memory);

/* These read plain numbers and numpy's alike. `value` may be NULL. */
gboolean inferd_number(double *dst, const aie_value *value);
gboolean inferd_numbers(double *dst, size_t count, const aie_value *value);

/* FALSE means that JSON has no form for some array's type. */
gboolean inferd_append_json(GString *json, const aie_value *value);

/* result.c */

/* An item of one of a result's lists. */
typedef struct {
    GQuark label;
    float score;  /* -1 if it has none */
    int class_id; /* the same */
    GstVideoRectangle box;
    GstStructure *details; /* NULL if it has no box */
} InferdItem;

/* It never changes, and has the references of a g_atomic_rc_box. */
typedef struct {
    guint64 frame;
    gint64 arrival; /* of that frame */
    int width, height;
    char *json;
    GArray *items;
    GstBuffer *mask; /* a class for each pixel, or NULL */
} InferdResult;

/* A failure gives NULL, and sets `error`. */
InferdResult *inferd_result_new(const char **error, const aie_data *output,
                                const InferdFrame *frame, const char *input);
void inferd_result_release(InferdResult *result);
void inferd_result_attach(const InferdResult *result, GstBuffer *buffer);

/* analytics.c, where GStreamer has that library */

void inferd_attach_analytics(const InferdResult *result, GstBuffer *buffer);

#endif
