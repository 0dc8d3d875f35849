/* From a GstBuffer to a request. Planes that lie behind one descriptor are sent where they are. */
#include <gst/allocators/allocators.h>
#include <sys/stat.h>

#include "inferd.h"

enum { MAX_ATTACHMENTS = 128 }; /* each takes a descriptor; further frames are copied */

/* A GstMemory may be freed on any thread, and after the element. So it carries a flag that says so,
 * which lives for as long as the memory or any attachment refers to it. */
typedef struct {
    gint *freed;
    aie_data data;
} Attachment;

static void on_memory_freed(gpointer freed)
{
    g_atomic_int_set((gint *)freed, TRUE);
    g_atomic_rc_box_release(freed);
}

static gint *flag_of(GstMemory *memory)
{
    static GMutex lock; /* for two elements that see the same memory */
    GQuark key = g_quark_from_static_string("inferd-freed");
    GstMiniObject *whole = GST_MINI_OBJECT_CAST(memory->parent ? memory->parent : memory);
    g_mutex_lock(&lock);
    gint *freed = gst_mini_object_get_qdata(whole, key);
    if (!freed) {
        freed = g_atomic_rc_box_new0(gint);
        gst_mini_object_set_qdata(whole, key, freed, on_memory_freed);
    }
    g_mutex_unlock(&lock);
    return freed;
}

static gboolean attach(aie_data *dst, InferdAttachments *attachments, GstMemory *memory)
{
    Attachment new = {.freed = flag_of(memory)};
    for (guint i = 0; i < attachments->items->len; i++) {
        Attachment *each = &g_array_index(attachments->items, Attachment, i);
        if (each->freed == new.freed) {
            *dst = each->data;
            return TRUE;
        }
    }
    if (attachments->items->len == MAX_ATTACHMENTS ||
        aie_attach(&new.data, attachments->client, gst_fd_memory_get_fd(memory)))
        return FALSE;
    g_atomic_rc_box_acquire(new.freed);
    g_array_append_val(attachments->items, new);
    *dst = new.data;
    return TRUE;
}

static void detach(InferdAttachments *attachments, guint index)
{
    Attachment *attachment = &g_array_index(attachments->items, Attachment, index);
    aie_free(attachments->client, &attachment->data);
    g_atomic_rc_box_release(attachment->freed);
    g_array_remove_index_fast(attachments->items, index);
}

void inferd_attachments_init(InferdAttachments *attachments)
{
    *attachments = (InferdAttachments){.items = g_array_new(FALSE, FALSE, sizeof(Attachment))};
}

void inferd_attachments_sweep(InferdAttachments *attachments)
{
    for (guint i = attachments->items->len; i--;)
        if (g_atomic_int_get(g_array_index(attachments->items, Attachment, i).freed))
            detach(attachments, i);
}

void inferd_attachments_clear(InferdAttachments *attachments)
{
    while (attachments->items->len)
        detach(attachments, 0);
    g_array_unref(attachments->items);
}

/* A frame has no fields for the planes that its format lacks, and those are zero here. */
static void set_layout(aie_frame *dst, const gsize *starts, const gint *strides, guint planes)
{
    dst->stride = (size_t)strides[0];
    dst->uv_offset = planes > 1 ? starts[1] - starts[0] : 0;
    dst->uv_stride = planes > 1 ? (size_t)strides[1] : 0;
    dst->v_offset = planes > 2 ? starts[2] - starts[0] : 0;
}

static gboolean is_same_file(GstMemory *one, GstMemory *other)
{
    struct stat a, b;
    return one == other ||
           (!fstat(gst_fd_memory_get_fd(one), &a) && !fstat(gst_fd_memory_get_fd(other), &b) &&
            a.st_dev == b.st_dev && a.st_ino == b.st_ino);
}

/* Succeeds if the planes follow each other in one file, with the same stride for U and V. */
static gboolean find_in_place(aie_frame *dst, InferdAttachments *attachments,
                              const InferdFrame *frame)
{
    const GstVideoInfo *info = &frame->info;
    const GstVideoMeta *meta = gst_buffer_get_video_meta(frame->buffer);
    const gsize *offsets = meta ? meta->offset : info->offset;
    const gint *strides = meta ? meta->stride : info->stride;
    guint planes = GST_VIDEO_INFO_N_PLANES(info);
    gsize starts[GST_VIDEO_MAX_PLANES] = {0}, end = 0;
    GstMemory *first = NULL;
    for (guint plane = 0; plane < planes; plane++) {
        guint index, count;
        gsize skip;
        if (strides[plane] <= 0 || (plane == 2 && strides[2] != strides[1]))
            return FALSE;
        gsize size = (gsize)strides[plane] * (gsize)GST_VIDEO_INFO_COMP_HEIGHT(info, plane);
        if (!gst_buffer_find_memory(frame->buffer, offsets[plane], size, &index, &count, &skip))
            return FALSE;
        GstMemory *memory = gst_buffer_peek_memory(frame->buffer, index);
        first = first ? first : memory;
        starts[plane] = memory->offset + skip;
        if (count > 1 || starts[plane] < end || !gst_is_fd_memory(memory) ||
            !is_same_file(first, memory))
            return FALSE;
        end = starts[plane] + size;
    }
    aie_data file;
    set_layout(dst, starts, strides, planes);
    return attach(&file, attachments, first) &&
           !aie_view(&dst->data, &file, starts[0], end - starts[0]);
}

static gboolean copy_pixels(const aie_data *dst, GstVideoInfo *layout, InferdFrame *frame)
{
    GstVideoFrame from, to;
    if (!gst_video_frame_map(&from, &frame->info, frame->buffer, GST_MAP_READ))
        return FALSE;
    g_autoptr(GstBuffer) wrapped =
        gst_buffer_new_wrapped_full(0, dst->data, dst->length, 0, dst->length, NULL, NULL);
    gboolean copied = gst_video_frame_map(&to, layout, wrapped, GST_MAP_WRITE);
    if (copied) {
        copied = gst_video_frame_copy(&to, &from);
        gst_video_frame_unmap(&to);
    }
    gst_video_frame_unmap(&from);
    return copied;
}

int inferd_frame_encode(aie_data *dst, const char **error, InferdAttachments *attachments,
                        InferdFrame *frame, const aie_value *question)
{
    aie_client *client = attachments->client;
    aie_frame form = inferd_describe(&frame->info);
    aie_data copy = {0};
    int code = AIE_SUCCESS;
    if (!find_in_place(&form, attachments, frame)) {
        GstVideoInfo layout;
        gst_video_info_set_format(&layout, GST_VIDEO_INFO_FORMAT(&frame->info), (guint)form.width,
                                  (guint)form.height);
        code = aie_alloc(&copy, client, layout.size);
        if (!code && !copy_pixels(&copy, &layout, frame)) {
            aie_free(client, &copy);
            *error = "the frame cannot be read, or is smaller than its caps say";
            return AIE_INVALID_PARAM;
        }
        form.data = copy;
        set_layout(&form, layout.offset, layout.stride, GST_VIDEO_INFO_N_PLANES(&layout));
        gst_clear_buffer(&frame->buffer);
    }
    code = code ? code : aie_encode_frame(dst, client, &form, question);
    aie_free(client, &copy); /* the request keeps it */
    *error = aie_last_error();
    return code;
}
