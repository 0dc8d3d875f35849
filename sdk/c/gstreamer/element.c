/* The element `inferd`: its properties, when it waits, and what a failure costs. */
#include <gst/base/gstbasetransform.h>

#include "inferd.h"

GST_DEBUG_CATEGORY_STATIC(debug);
#define GST_CAT_DEFAULT debug

enum { HELD_BUFFERS = 2 }; /* by the caller, while frames go on without their results */

/* How long the end of a stream waits for frames that have gone on. */
static const gint64 DRAIN_TIME = 2 * G_TIME_SPAN_SECOND;

typedef enum { MODE_AUTO, MODE_EVERY, MODE_NEWEST } Mode;

enum {
    PROP_ENGINE = 1,
    PROP_DIR,
    PROP_OPTIONS,
    PROP_PRIORITY,
    PROP_TIMEOUT,
    PROP_MODE,
    PROP_MAX_AGE
};

G_DECLARE_FINAL_TYPE(GstInferd, gst_inferd, GST, INFERD, GstBaseTransform)

struct _GstInferd {
    GstBaseTransform parent;

    /* The properties are under the object's lock. */
    char *engine, *dir;
    GstStructure *options;
    int priority;
    double timeout, max_age;
    Mode mode;

    /* So is what the outcomes have told. */
    InferdResult *newest;
    int last_code;
    gboolean no_service, failed;

    /* These last from `start` to `stop`. Other threads than the stream's take the lock for them. */
    InferdCaller *caller;
    GstAllocator *allocator;
    char *started_engine;

    /* These are the streaming thread's. */
    GstVideoInfo info;
    guint64 frames;
    guint64 scene_start; /* the results of earlier frames have another size, or are before a seek */
    gboolean asked_upstream;
    gint live;
};

G_DEFINE_TYPE(GstInferd, gst_inferd, GST_TYPE_BASE_TRANSFORM)

/* Says whether a failure before the first result means that there will never be one. A live
 * pipeline goes on without a service or a model, since its video has a worth of its own. */
static gboolean is_hopeless(GstInferd *self, const InferdOutcome *outcome)
{
    int code = outcome->code;
    if (code == AIE_ENGINE_NOT_EXIST || code == AIE_ACCESS_DENIED || code == AIE_INVALID_PARAM)
        return TRUE;
    return !g_atomic_int_get(&self->live) &&
           (outcome->no_service || code == AIE_PLUGIN_LOAD_FAILED);
}

/* A run of failures of one kind gets one message. */
static void on_failure(GstInferd *self, const InferdFrame *frame, const InferdOutcome *outcome)
{
    GST_OBJECT_LOCK(self);
    gboolean fatal = !self->newest && is_hopeless(self, outcome);
    gboolean repeated = self->failed || (!fatal && outcome->code == self->last_code &&
                                         outcome->no_service == self->no_service);
    self->last_code = outcome->code;
    self->no_service = outcome->no_service;
    self->failed |= fatal;
    GST_OBJECT_UNLOCK(self);
    g_autofree char *text =
        g_strdup_printf("frame %" G_GUINT64_FORMAT " has no result from engine '%s': %s",
                        frame->number, self->started_engine, outcome->error);
    if (repeated)
        GST_DEBUG_OBJECT(self, "%s", text);
    else if (fatal)
        GST_ELEMENT_ERROR(self, RESOURCE, FAILED, ("%s", text), ("code %d", outcome->code));
    else
        GST_ELEMENT_WARNING(self, RESOURCE, FAILED, ("%s", text), ("code %d", outcome->code));
}

static void on_outcome(const InferdFrame *frame, const InferdOutcome *given, gpointer user)
{
    GstInferd *self = user;
    InferdOutcome outcome = *given;
    g_autofree char *name = gst_object_get_name(GST_OBJECT(self));
    InferdResult *result =
        outcome.code ? NULL : inferd_result_new(&outcome.error, outcome.output, frame, name);
    if (!result) {
        outcome.code = outcome.code ? outcome.code : AIE_INVALID_PARAM;
        on_failure(self, frame, &outcome);
        return;
    }
    GstStructure *fields = gst_structure_new(
        "inferd", "engine", G_TYPE_STRING, self->started_engine, "frame", G_TYPE_UINT64,
        frame->number, "timestamp", G_TYPE_UINT64, frame->timestamp, "stream-time", G_TYPE_UINT64,
        frame->stream_time, "running-time", G_TYPE_UINT64, frame->running_time, "json",
        G_TYPE_STRING, result->json, NULL);
    GST_OBJECT_LOCK(self);
    InferdResult *replaced = self->newest;
    self->newest = result;
    self->last_code = AIE_SUCCESS;
    self->no_service = FALSE;
    GST_OBJECT_UNLOCK(self);
    inferd_result_release(replaced);
    gst_element_post_message(GST_ELEMENT(self), gst_message_new_element(GST_OBJECT(self), fields));
}

/* Upstream may be unable to say, as v4l2src is without a frame rate. It is then asked again at the
 * next frame, and counts as live unless it has a duration. */
static gboolean is_live(GstInferd *self)
{
    if (!self->asked_upstream) {
        g_autoptr(GstQuery) query = gst_query_new_latency();
        GstPad *pad = GST_BASE_TRANSFORM_SINK_PAD(self);
        gboolean live;
        gint64 duration;
        self->asked_upstream = gst_pad_peer_query(pad, query);
        if (self->asked_upstream)
            gst_query_parse_latency(query, &live, NULL, NULL);
        else
            live = !gst_pad_peer_query_duration(pad, GST_FORMAT_TIME, &duration) || duration < 0;
        g_atomic_int_set(&self->live, live);
    }
    return g_atomic_int_get(&self->live);
}

static gboolean looks_at_every(GstInferd *self)
{
    gboolean live = is_live(self);
    GST_OBJECT_LOCK(self);
    Mode mode = self->mode;
    GST_OBJECT_UNLOCK(self);
    return mode == MODE_EVERY || (mode == MODE_AUTO && !live);
}

/* Attaches the newest result, if its frame is not before that number or that time. */
static void attach_newest(GstInferd *self, GstBuffer *buffer, guint64 number, gint64 arrival)
{
    GST_OBJECT_LOCK(self);
    InferdResult *result = self->newest ? g_atomic_rc_box_acquire(self->newest) : NULL;
    GST_OBJECT_UNLOCK(self);
    if (result && result->frame >= number && result->arrival >= arrival)
        inferd_result_attach(result, buffer);
    inferd_result_release(result);
}

static GstFlowReturn transform_ip(GstBaseTransform *base, GstBuffer *buffer)
{
    GstInferd *self = GST_INFERD(base);
    GstClockTime timestamp = GST_BUFFER_PTS(buffer);
    gboolean timed = base->segment.format == GST_FORMAT_TIME;
    InferdFrame frame = {
        .buffer = buffer,
        .info = self->info,
        .number = self->frames++,
        .timestamp = timestamp,
        .stream_time = timed
                           ? gst_segment_to_stream_time(&base->segment, GST_FORMAT_TIME, timestamp)
                           : GST_CLOCK_TIME_NONE,
        .running_time =
            timed ? gst_segment_to_running_time(&base->segment, GST_FORMAT_TIME, timestamp)
                  : GST_CLOCK_TIME_NONE,
        .arrival = g_get_monotonic_time(),
    };
    gboolean every = looks_at_every(self);
    GST_OBJECT_LOCK(self);
    gboolean waits = every && !self->no_service; /* or each frame would take the whole timeout */
    gint64 max_age = (gint64)(self->max_age * G_USEC_PER_SEC);
    GST_OBJECT_UNLOCK(self);

    /* Metadata can be added only while the caller has no reference to the buffer. */
    if (!every)
        attach_newest(self, buffer, self->scene_start, frame.arrival - max_age);
    inferd_caller_offer(self->caller, &frame);
    if (waits) {
        if (!inferd_caller_wait(self->caller, G_MAXINT64))
            return GST_FLOW_FLUSHING;
        attach_newest(self, buffer, frame.number, frame.arrival);
    }

    GST_OBJECT_LOCK(self);
    gboolean failed = self->failed;
    GST_OBJECT_UNLOCK(self);
    return failed ? GST_FLOW_ERROR : GST_FLOW_OK;
}

static gboolean set_caps(GstBaseTransform *base, GstCaps *caps, G_GNUC_UNUSED GstCaps *same)
{
    GstInferd *self = GST_INFERD(base);
    self->scene_start = self->frames;
    return inferd_caps_parse(&self->info, caps);
}

static gboolean propose_allocation(GstBaseTransform *base, GstQuery *decided, GstQuery *query)
{
    GstInferd *self = GST_INFERD(base);
    /* This asks downstream, which need not answer. */
    GST_BASE_TRANSFORM_CLASS(gst_inferd_parent_class)->propose_allocation(base, decided, query);
    inferd_propose(query, self->allocator, looks_at_every(self) ? 0 : HELD_BUFFERS);
    return TRUE;
}

static void set_flushing(GstInferd *self, gboolean flushing)
{
    GST_OBJECT_LOCK(self);
    if (self->caller)
        inferd_caller_set_flushing(self->caller, flushing);
    GST_OBJECT_UNLOCK(self);
}

static void drain(GstInferd *self)
{
    inferd_caller_wait(self->caller, g_get_monotonic_time() + DRAIN_TIME);
}

static gboolean sink_event(GstBaseTransform *base, GstEvent *event)
{
    GstInferd *self = GST_INFERD(base);
    switch (GST_EVENT_TYPE(event)) {
    case GST_EVENT_FLUSH_START:
        set_flushing(self, TRUE);
        break;
    case GST_EVENT_FLUSH_STOP:
        set_flushing(self, FALSE);
        self->scene_start = self->frames;
        break;
    case GST_EVENT_SEGMENT: /* which is all that shows of a seek without a flush */
        self->scene_start = self->frames;
        break;
    case GST_EVENT_STREAM_START:
        self->asked_upstream = FALSE;
        self->scene_start = self->frames;
        break;
    case GST_EVENT_EOS:
        drain(self);
        break;
    default:
        break;
    }
    return GST_BASE_TRANSFORM_CLASS(gst_inferd_parent_class)->sink_event(base, event);
}

static gboolean on_query(GstBaseTransform *base, GstPadDirection direction, GstQuery *query)
{
    if (direction == GST_PAD_SINK && GST_QUERY_TYPE(query) == GST_QUERY_DRAIN)
        drain(GST_INFERD(base)); /* upstream wants its buffers back */
    return GST_BASE_TRANSFORM_CLASS(gst_inferd_parent_class)->query(base, direction, query);
}

static gboolean start(GstBaseTransform *base)
{
    GstInferd *self = GST_INFERD(base);
    g_autofree char *error = NULL;
    GST_OBJECT_LOCK(self);
    InferdCallerConfig config = {
        self->dir, self->engine, self->priority, self->timeout, self->options, on_outcome, self};
    self->last_code = AIE_SUCCESS;
    self->no_service = self->failed = self->asked_upstream = FALSE;
    self->frames = self->scene_start = 0;
    if (!self->engine)
        error = g_strdup("set the property `engine` to the name of an engine");
    else if ((self->caller = inferd_caller_new(&config, &error)))
        self->started_engine = g_strdup(self->engine);
    GST_OBJECT_UNLOCK(self);
    if (error)
        GST_ELEMENT_ERROR(self, RESOURCE, SETTINGS, ("%s", error), (NULL));
    else
        self->allocator = inferd_allocator_new();
    return !error;
}

static gboolean stop(GstBaseTransform *base)
{
    GstInferd *self = GST_INFERD(base);
    GST_OBJECT_LOCK(self);
    InferdCaller *caller = g_steal_pointer(&self->caller);
    GST_OBJECT_UNLOCK(self);
    g_clear_pointer(&caller, inferd_caller_free);
    g_clear_pointer(&self->allocator, inferd_allocator_close);
    g_clear_pointer(&self->newest, inferd_result_release);
    g_clear_pointer(&self->started_engine, g_free);
    return TRUE;
}

static GstStateChangeReturn change_state(GstElement *element, GstStateChange change)
{
    if (change == GST_STATE_CHANGE_PAUSED_TO_READY) /* which waits for the streaming thread */
        set_flushing(GST_INFERD(element), TRUE);
    return GST_ELEMENT_CLASS(gst_inferd_parent_class)->change_state(element, change);
}

static void set_property(GObject *object, guint id, const GValue *value, GParamSpec *spec)
{
    GstInferd *self = GST_INFERD(object);
    GST_OBJECT_LOCK(self);
    switch (id) {
    case PROP_ENGINE:
        g_free(self->engine);
        self->engine = g_value_dup_string(value);
        break;
    case PROP_DIR:
        g_free(self->dir);
        self->dir = g_value_dup_string(value);
        break;
    case PROP_OPTIONS:
        gst_clear_structure(&self->options);
        self->options = g_value_dup_boxed(value);
        break;
    case PROP_PRIORITY:
        self->priority = g_value_get_int(value);
        break;
    case PROP_TIMEOUT:
        self->timeout = g_value_get_double(value);
        break;
    case PROP_MODE:
        self->mode = (Mode)g_value_get_enum(value);
        break;
    case PROP_MAX_AGE:
        self->max_age = g_value_get_double(value);
        break;
    default:
        G_OBJECT_WARN_INVALID_PROPERTY_ID(object, id, spec);
    }
    GST_OBJECT_UNLOCK(self);
}

static void get_property(GObject *object, guint id, GValue *value, GParamSpec *spec)
{
    GstInferd *self = GST_INFERD(object);
    GST_OBJECT_LOCK(self);
    switch (id) {
    case PROP_ENGINE:
        g_value_set_string(value, self->engine);
        break;
    case PROP_DIR:
        g_value_set_string(value, self->dir);
        break;
    case PROP_OPTIONS:
        g_value_set_boxed(value, self->options);
        break;
    case PROP_PRIORITY:
        g_value_set_int(value, self->priority);
        break;
    case PROP_TIMEOUT:
        g_value_set_double(value, self->timeout);
        break;
    case PROP_MODE:
        g_value_set_enum(value, (gint)self->mode);
        break;
    case PROP_MAX_AGE:
        g_value_set_double(value, self->max_age);
        break;
    default:
        G_OBJECT_WARN_INVALID_PROPERTY_ID(object, id, spec);
    }
    GST_OBJECT_UNLOCK(self);
}

static void finalize(GObject *object)
{
    GstInferd *self = GST_INFERD(object);
    g_free(self->engine);
    g_free(self->dir);
    gst_clear_structure(&self->options);
    G_OBJECT_CLASS(gst_inferd_parent_class)->finalize(object);
}

static void install_properties(GObjectClass *class)
{
    static const GEnumValue modes[] = {
        {MODE_AUTO, "newest for a live source, and otherwise every", "auto"},
        {MODE_EVERY, "Each frame waits for its own result", "every"},
        {MODE_NEWEST, "No frame waits, and each gets the newest result", "newest"},
        {0, NULL, NULL},
    };
    const GParamFlags plain = G_PARAM_READWRITE | G_PARAM_CONSTRUCT | G_PARAM_STATIC_STRINGS;
    const GParamFlags at_start = plain | GST_PARAM_MUTABLE_READY;
    const GParamFlags any_time = plain | GST_PARAM_MUTABLE_PLAYING;
    const double year = 365 * 86400;
    GParamSpec *specs[] = {
        [PROP_ENGINE] = g_param_spec_string(
            "engine", NULL, "The name of an engine with a vision plugin", NULL, at_start),
        [PROP_DIR] = g_param_spec_string(
            "dir", NULL, "The service's socket folder; by default $INFERD_DIR or the usual places",
            NULL, at_start),
        [PROP_OPTIONS] = g_param_spec_boxed(
            "options", NULL, "Keywords for each request, such as options,threshold=0.5",
            GST_TYPE_STRUCTURE, at_start),
        [PROP_PRIORITY] = g_param_spec_int(
            "priority", NULL, "A worker serves higher priorities first", -100, 100, 0, at_start),
        [PROP_TIMEOUT] = g_param_spec_double(
            "timeout", NULL, "Seconds that a frame's result may take", 0.001, year, 30, at_start),
        [PROP_MODE] =
            g_param_spec_enum("mode", NULL, "Which frames are looked at",
                              g_enum_register_static("GstInferdMode", modes), MODE_AUTO, any_time),
        [PROP_MAX_AGE] = g_param_spec_double(
            "max-age", NULL, "Seconds after a frame in which its result may go on later frames", 0,
            year, 2, any_time),
    };
    class->set_property = set_property;
    class->get_property = get_property;
    g_object_class_install_properties(class, G_N_ELEMENTS(specs), specs);
}

static void gst_inferd_class_init(GstInferdClass *class)
{
    install_properties(G_OBJECT_CLASS(class));
    G_OBJECT_CLASS(class)->finalize = finalize;

    GstElementClass *element = GST_ELEMENT_CLASS(class);
    g_autoptr(GstCaps) caps = inferd_caps_new();
    GST_MINI_OBJECT_FLAG_SET(caps, GST_MINI_OBJECT_FLAG_MAY_BE_LEAKED);
    gst_element_class_add_pad_template(
        element, gst_pad_template_new("sink", GST_PAD_SINK, GST_PAD_ALWAYS, caps));
    gst_element_class_add_pad_template(
        element, gst_pad_template_new("src", GST_PAD_SRC, GST_PAD_ALWAYS, caps));
    gst_element_class_set_static_metadata(
        element, "inferd", "Filter/Analyzer/Video",
        "Has an engine of inferd look at the video, and attaches what it finds", "inferd");
    element->change_state = change_state;

    GstBaseTransformClass *transform = GST_BASE_TRANSFORM_CLASS(class);
    transform->start = start;
    transform->stop = stop;
    transform->set_caps = set_caps;
    transform->propose_allocation = propose_allocation;
    transform->sink_event = sink_event;
    transform->query = on_query;
    transform->transform_ip = transform_ip;
}

static void gst_inferd_init(GstInferd *self)
{
    gst_base_transform_set_in_place(GST_BASE_TRANSFORM(self), TRUE);
}

static gboolean plugin_init(GstPlugin *plugin)
{
    GST_DEBUG_CATEGORY_INIT(debug, "inferd", 0, "inferd");
    return gst_element_register(plugin, "inferd", GST_RANK_NONE, gst_inferd_get_type());
}

GST_PLUGIN_DEFINE(GST_VERSION_MAJOR, GST_VERSION_MINOR, inferd, "Inference by the service inferd",
                  plugin_init, VERSION, GST_LICENSE_UNKNOWN, PACKAGE, "inferd")
