/* The shared memory that the element offers upstream: a sealed memfd for each frame.
 *
 * A buffer pool throws a buffer away if its memory is still in use elsewhere, as it is whenever a
 * later element adds metadata to a frame that the worker is reading. A new memfd has to be cleared
 * and mapped in two processes, so the allocator keeps the memory that comes back and reuses it.
 */
#include <fcntl.h>
#include <gst/allocators/allocators.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "inferd.h"

/* Each takes descriptors. The further frames of a long queue get ordinary memory. */
enum { MAX_MEMFDS = 64 };

G_DECLARE_FINAL_TYPE(InferdAllocator, inferd_allocator, INFERD, ALLOCATOR, GstFdAllocator)

struct _InferdAllocator {
    GstFdAllocator parent;
    gint memfds;
    GSList *spare; /* this and `closed` are under the object's lock */
    gboolean closed;
};

G_DEFINE_TYPE(InferdAllocator, inferd_allocator, GST_TYPE_FD_ALLOCATOR)

/* Runs when a memory's last reference goes, and says whether to free it. */
static gboolean take_back(GstMiniObject *object)
{
    GstMemory *memory = GST_MEMORY_CAST(object);
    InferdAllocator *self = INFERD_ALLOCATOR(memory->allocator);
    GST_OBJECT_LOCK(self);
    gboolean closed = self->closed;
    if (!closed)
        self->spare = g_slist_prepend(self->spare, gst_memory_ref(memory));
    GST_OBJECT_UNLOCK(self);
    return closed;
}

static GstMemory *take_spare(InferdAllocator *self, gsize size)
{
    for (;;) {
        GST_OBJECT_LOCK(self);
        GstMemory *memory = self->spare ? self->spare->data : NULL;
        self->spare = g_slist_delete_link(self->spare, self->spare);
        GST_OBJECT_UNLOCK(self);
        if (!memory || memory->maxsize == size)
            return memory;
        memory->mini_object.dispose = NULL;
        gst_memory_unref(memory);
        g_atomic_int_add(&self->memfds, -1);
    }
}

/* All elements share the process's descriptors, and a frame that is sent takes a second one.
 * The kernel gives out the lowest that is free, so a new one shows how many are in use. */
static gboolean is_scarce(int fd)
{
    struct rlimit limit;
    return getrlimit(RLIMIT_NOFILE, &limit) || (rlim_t)fd > limit.rlim_cur / 3;
}

static GstMemory *make(InferdAllocator *self, gsize size)
{
    if (g_atomic_int_get(&self->memfds) >= MAX_MEMFDS)
        return NULL;
    int fd = memfd_create("inferd-frame", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0)
        return NULL;
    /* With every page reserved now, running out is an error here and not a SIGBUS later. */
    if (is_scarce(fd) || posix_fallocate(fd, 0, (off_t)size) ||
        fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)) {
        close(fd);
        return NULL;
    }
    GstMemory *memory =
        gst_fd_allocator_alloc(GST_ALLOCATOR(self), fd, size, GST_FD_MEMORY_FLAG_KEEP_MAPPED);
    /* The first mapping is the one that stays, so it must allow both reading and writing. */
    GstMapInfo map;
    if (!gst_memory_map(memory, &map, GST_MAP_READWRITE)) {
        gst_memory_unref(memory);
        return NULL;
    }
    gst_memory_unmap(memory, &map);
    memory->mini_object.dispose = take_back;
    g_atomic_int_inc(&self->memfds);
    return memory;
}

static GstMemory *allocate(GstAllocator *allocator, gsize size, GstAllocationParams *params)
{
    InferdAllocator *self = INFERD_ALLOCATOR(allocator);
    gsize whole = params->prefix + size + params->padding;
    GstMemory *memory = NULL;
    /* A mapping is aligned to a page. Flags ask for such things as zeros, which reuse spoils. */
    if (!params->flags && params->align < (gsize)getpagesize()) {
        memory = take_spare(self, whole);
        memory = memory ? memory : make(self, whole);
    }
    if (!memory)
        return gst_allocator_alloc(NULL, size, params);
    GST_MINI_OBJECT_FLAGS(memory) = GST_MINI_OBJECT_FLAG_LOCKABLE;
    gst_memory_resize(memory, (gssize)params->prefix - (gssize)memory->offset, size);
    return memory;
}

static void inferd_allocator_class_init(InferdAllocatorClass *class)
{
    GST_ALLOCATOR_CLASS(class)->alloc = allocate;
}

static void inferd_allocator_init(InferdAllocator *self)
{
    GST_OBJECT_FLAG_UNSET(self, (guint)GST_ALLOCATOR_FLAG_CUSTOM_ALLOC);
}

GstAllocator *inferd_allocator_new(void)
{
    return gst_object_ref_sink(g_object_new(inferd_allocator_get_type(), NULL));
}

void inferd_allocator_close(GstAllocator *allocator)
{
    InferdAllocator *self = INFERD_ALLOCATOR(allocator);
    GST_OBJECT_LOCK(self);
    self->closed = TRUE;
    GSList *spare = g_steal_pointer(&self->spare);
    GST_OBJECT_UNLOCK(self);
    g_slist_free_full(spare, (GDestroyNotify)gst_mini_object_unref);
    gst_object_unref(self);
}

/* Says whether downstream offers memory of its own, such as a display's, which saves it a copy. */
static gboolean has_special_memory(GstQuery *query)
{
    g_autoptr(GstBufferPool) pool = NULL;
    g_autoptr(GstAllocator) allocator = NULL;
    if (gst_query_get_n_allocation_pools(query))
        gst_query_parse_nth_allocation_pool(query, 0, &pool, NULL, NULL, NULL);
    if (gst_query_get_n_allocation_params(query))
        gst_query_parse_nth_allocation_param(query, 0, &allocator, NULL);
    return (pool && G_OBJECT_TYPE(pool) != GST_TYPE_VIDEO_BUFFER_POOL) ||
           (allocator && g_strcmp0(allocator->mem_type, GST_ALLOCATOR_SYSMEM));
}

static void offer_shared_memory(GstQuery *query, GstAllocator *allocator)
{
    GstAllocationParams params;
    gst_allocation_params_init(&params);
    if (gst_query_get_n_allocation_params(query)) {
        gst_query_parse_nth_allocation_param(query, 0, NULL, &params);
        gst_query_set_nth_allocation_param(query, 0, allocator, &params);
    } else {
        gst_query_add_allocation_param(query, allocator, &params);
    }

    GstCaps *caps;
    gboolean needs_pool;
    guint size, least, most;
    gst_query_parse_allocation(query, &caps, &needs_pool);
    gst_query_parse_nth_allocation_pool(query, 0, NULL, &size, &least, &most);
    g_autoptr(GstBufferPool) pool = needs_pool ? gst_video_buffer_pool_new() : NULL;
    if (!pool)
        return;
    GstStructure *config = gst_buffer_pool_get_config(pool);
    gst_buffer_pool_config_set_params(config, caps, size, least, most);
    gst_buffer_pool_config_set_allocator(config, allocator, &params);
    if (gst_buffer_pool_set_config(pool, config))
        gst_query_set_nth_allocation_pool(query, 0, pool, size, least, most);
}

void inferd_propose(GstQuery *query, GstAllocator *allocator, guint held)
{
    GstCaps *caps;
    GstVideoInfo info;
    gst_query_parse_allocation(query, &caps, NULL);
    if (!caps || !inferd_caps_parse(&info, caps))
        return;

    /* Upstream then crops by itself, so that boxes are in the pixels that the caps describe. */
    guint index;
    while (gst_query_find_allocation_meta(query, GST_VIDEO_CROP_META_API_TYPE, &index))
        gst_query_remove_nth_allocation_meta(query, index);

    if (!gst_query_get_n_allocation_pools(query))
        gst_query_add_allocation_pool(query, NULL, (guint)info.size, 0, 0);
    for (guint i = 0; i < gst_query_get_n_allocation_pools(query); i++) {
        g_autoptr(GstBufferPool) pool = NULL;
        guint size, least, most;
        gst_query_parse_nth_allocation_pool(query, i, &pool, &size, &least, &most);
        least = most ? MIN(least + held, most) : least + held;
        gst_query_set_nth_allocation_pool(query, i, pool, size, least, most);
    }

    GstCapsFeatures *features = gst_caps_get_features(caps, 0);
    if (!has_special_memory(query) &&
        !gst_caps_features_contains(features, GST_CAPS_FEATURE_MEMORY_DMABUF))
        offer_shared_memory(query, allocator);
}
