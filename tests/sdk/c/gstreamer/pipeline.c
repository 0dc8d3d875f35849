/* Runs the pipeline in its argument. It prints each message, and the regions of each frame that
 * reaches the element "out". Lines on its standard input steer the pipeline and the appsrc "in":
 *
 *     push KIND FILE [OFFSET STRIDE]...    caps CAPS    seek    segment    end    stop
 *
 * Latency queries fail at the element "mute".
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <gst/allocators/allocators.h>
#include <gst/video/video.h>
#include <locale.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MARGIN = 4096 + 8 }; /* before a frame in its memfd */

static GstElement *pipeline, *in;

static GstPadProbeReturn on_frame(GstPad *pad, GstPadProbeInfo *info, gpointer user)
{
    (void)pad, (void)user;
    g_autoptr(GString) line = g_string_new("frame [");
    gpointer state = NULL;
    GstVideoRegionOfInterestMeta *region;
    while ((region = (void *)gst_buffer_iterate_meta_filtered(
                info->data, &state, GST_VIDEO_REGION_OF_INTEREST_META_API_TYPE))) {
        GstStructure *details = gst_video_region_of_interest_meta_get_param(region, "detection");
        guint64 frame;
        gst_structure_get_uint64(details, "frame", &frame);
        g_string_append_printf(line, "%s[\"%s\",[%u,%u,%u,%u],%u,%s]", line->len > 7 ? "," : "",
                               g_quark_to_string(region->roi_type), region->x, region->y, region->w,
                               region->h, (guint)frame, gst_structure_get_string(details, "json"));
    }
    g_print("%s]\n", line->str);
    return GST_PAD_PROBE_OK;
}

static GstPadProbeReturn on_query(GstPad *pad, GstPadProbeInfo *info, gpointer user)
{
    (void)pad, (void)user;
    return GST_QUERY_TYPE(info->data) == GST_QUERY_LATENCY ? GST_PAD_PROBE_DROP : GST_PAD_PROBE_OK;
}

static GstBusSyncReply on_message(GstBus *bus, GstMessage *message, gpointer user)
{
    (void)bus, (void)user;
    g_autoptr(GError) error = NULL;
    guint64 frame;
    if (gst_message_has_name(message, "inferd")) {
        const GstStructure *fields = gst_message_get_structure(message);
        gst_structure_get_uint64(fields, "frame", &frame);
        g_print("result [%u,%s]\n", (guint)frame, gst_structure_get_string(fields, "json"));
    } else if (message->type == GST_MESSAGE_WARNING) {
        gst_message_parse_warning(message, &error, NULL);
        g_print("warning %s\n", error->message);
    } else if (message->type == GST_MESSAGE_ERROR) {
        gst_message_parse_error(message, &error, NULL);
        g_print("error %s\n", error->message);
    } else if (message->type == GST_MESSAGE_EOS) {
        g_print("end \n");
    }
    gst_message_unref(message);
    return GST_BUS_DROP;
}

/* A machine need not have DMA-BUFs, so a sealed memfd stands for one in GStreamer's allocator. */
static GstMemory *memory_of(const char *kind, const char *bytes, gsize size)
{
    if (g_str_equal(kind, "plain")) {
        gpointer copy = g_memdup2(bytes, size);
        return gst_memory_new_wrapped(0, copy, size, 0, size, copy, g_free);
    }
    int fd = memfd_create(kind, MFD_ALLOW_SEALING);
    g_assert_true(pwrite(fd, bytes, size, MARGIN) == (gssize)size);
    g_assert_true(g_str_equal(kind, "unsealed") || !fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK));
    gboolean dma = g_str_equal(kind, "dma");
    g_autoptr(GstAllocator) allocator = dma ? gst_dmabuf_allocator_new() : gst_fd_allocator_new();
    GstMemory *memory = dma ? gst_dmabuf_allocator_alloc(allocator, fd, MARGIN + size)
                            : gst_fd_allocator_alloc(allocator, fd, MARGIN + size, 0);
    gst_memory_resize(memory, MARGIN, size);
    return memory;
}

/* The kind "apart" has a memfd for each of two planes, and "halves" two views of one memfd. */
static void push(char **words)
{
    g_autofree char *bytes = NULL;
    gsize size, offsets[GST_VIDEO_MAX_PLANES] = {0};
    gint strides[GST_VIDEO_MAX_PLANES] = {0};
    guint planes = 0;
    g_assert_true(g_file_get_contents(words[1], &bytes, &size, NULL));
    for (char **word = words + 2; *word; word += 2, planes++) {
        offsets[planes] = (gsize)atoi(word[0]);
        strides[planes] = atoi(word[1]);
    }
    g_autoptr(GstBuffer) buffer = gst_buffer_new();
    if (g_str_equal(words[0], "apart")) {
        gst_buffer_append_memory(buffer, memory_of("apart", bytes, offsets[1]));
        gst_buffer_append_memory(buffer, memory_of("apart", bytes + offsets[1], size - offsets[1]));
    } else if (g_str_equal(words[0], "halves")) {
        g_autoptr(GstMemory) whole = memory_of("halves", bytes, size);
        gst_buffer_append_memory(buffer, gst_memory_share(whole, 0, (gssize)offsets[1]));
        gst_buffer_append_memory(buffer, gst_memory_share(whole, (gssize)offsets[1], -1));
    } else {
        gst_buffer_append_memory(buffer, memory_of(words[0], bytes, size));
    }
    g_autoptr(GstCaps) caps = NULL;
    GstVideoInfo info;
    GstFlowReturn flow;
    g_object_get(in, "caps", &caps, NULL);
    gst_video_info_from_caps(&info, caps);
    if (planes)
        gst_buffer_add_video_meta_full(buffer, 0, GST_VIDEO_INFO_FORMAT(&info), (guint)info.width,
                                       (guint)info.height, planes, offsets, strides);
    g_signal_emit_by_name(in, "push-buffer", buffer, &flow);
}

static void obey(char **words)
{
    GstFlowReturn flow;
    if (g_str_equal(words[0], "push")) {
        push(words + 1);
    } else if (g_str_equal(words[0], "caps")) {
        gst_util_set_object_arg(G_OBJECT(in), "caps", words[1]);
    } else if (g_str_equal(words[0], "seek")) {
        g_assert_true(gst_element_seek_simple(pipeline, GST_FORMAT_TIME, GST_SEEK_FLAG_FLUSH, 0));
        g_print("done \n");
    } else if (g_str_equal(words[0], "segment")) {
        GstSegment segment;
        gst_segment_init(&segment, GST_FORMAT_TIME);
        segment.time = GST_SECOND;
        g_assert_true(gst_pad_push_event(in->srcpads->data, gst_event_new_segment(&segment)));
    } else if (g_str_equal(words[0], "end")) {
        g_signal_emit_by_name(in, "end-of-stream", &flow);
    } else {
        gst_element_set_state(pipeline, GST_STATE_NULL);
        g_print("done \n");
        gst_element_set_state(pipeline, GST_STATE_PLAYING);
    }
}

int main(int argc, char **argv)
{
    setlocale(LC_ALL, "");
    gst_init(&argc, &argv);
    GError *error = NULL;
    pipeline = gst_parse_launch(argv[1], &error);
    g_assert_no_error(error);
    in = gst_bin_get_by_name(GST_BIN(pipeline), "in");
    GstElement *out = gst_bin_get_by_name(GST_BIN(pipeline), "out");
    if (out)
        gst_pad_add_probe(out->sinkpads->data, GST_PAD_PROBE_TYPE_BUFFER, on_frame, NULL, NULL);
    g_autoptr(GstElement) mute = gst_bin_get_by_name(GST_BIN(pipeline), "mute");
    if (mute)
        gst_pad_add_probe(mute->srcpads->data, GST_PAD_PROBE_TYPE_QUERY_UPSTREAM, on_query, NULL,
                          NULL);
    gst_bus_set_sync_handler(pipeline->bus, on_message, NULL, NULL);
    gst_element_set_state(pipeline, GST_STATE_PLAYING);
    for (char line[4096]; fgets(line, sizeof line, stdin);) {
        g_auto(GStrv) words = g_strsplit(g_strchomp(line), " ", 0);
        obey(words);
    }
    gst_element_set_state(pipeline, GST_STATE_NULL);
    gst_clear_object(&in);
    gst_clear_object(&out);
    gst_clear_object(&pipeline);
    return 0;
}
