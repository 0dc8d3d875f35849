#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client.h"

enum {
    SMALLEST_SEGMENT = 64 * 1024,
    SEAL_FUTURE_WRITE = 0x10, /* linux/fcntl.h, since Linux 5.1 */
    SEALS = F_SEAL_SHRINK | F_SEAL_GROW | SEAL_FUTURE_WRITE | F_SEAL_SEAL,
};

static const double IDLE_SECONDS = 2.0;

/* A block keeps its range, which becomes a hole, so that freeing cannot fail. */
struct range {
    struct range *next;
    size_t start, end;
};

/* Nothing tells a parent when its child lets go of a block, so one that was live at a fork is
 * never reused. Its memory goes with its segment. Two counters cover a fork in another thread. */
static atomic_ulong forks_started, forks_finished;

static void before_fork(void)
{
    forks_started++;
}

static void in_parent(void)
{
    forks_finished++;
}

static void in_child(void)
{
    forks_finished = forks_started;
}

__attribute__((constructor)) static void count_forks(void)
{
    pthread_atfork(before_fork, in_parent, in_child);
}

int aie__segment_map(struct segment **dst, aie_client *client, int fd, size_t size, int protection,
                     int flags)
{
    struct segment *segment = malloc(sizeof *segment);
    void *base = segment ? mmap(NULL, size, protection, flags, fd, 0) : MAP_FAILED;
    if (base == MAP_FAILED) {
        aie__fail(0, "cannot map a shared segment of %zu bytes: %s", size, strerror(errno));
        free(segment);
        close(fd);
        return AIE_OUT_OF_MEMORY;
    }
    *segment = (struct segment){
        .references = 1, .id = ++client->memory.last_segment, .fd = fd, .base = base, .size = size};
    *dst = segment;
    return AIE_SUCCESS;
}

int aie__segment_adopt(struct segment **dst, aie_client *client, int fd, uint64_t size)
{
    struct stat file;
    int seals = fcntl(fd, F_GET_SEALS);
    if (seals >= 0 && (seals & SEALS) == SEALS && !fstat(fd, &file) && size &&
        size <= PTRDIFF_MAX && size <= (uint64_t)file.st_size &&
        size <= (uint64_t)file.st_blocks * 512)
        return aie__segment_map(dst, client, fd, (size_t)size, PROT_READ, MAP_SHARED);
    close(fd);
    return aie__fail(AIE_PROTOCOL_ERROR, "a shared segment is not sealed, reserved and whole");
}

void aie__segment_drop(aie_client *client, struct segment *segment)
{
    if (--segment->references)
        return;
    aie__links_retire(client, segment->id);
    munmap(segment->base, segment->size);
    close(segment->fd);
    for (struct range *hole; (hole = segment->holes); free(hole))
        segment->holes = hole->next;
    free(segment);
}

static int cannot_make(size_t size, int error)
{
    return aie__fail(AIE_OUT_OF_MEMORY, "cannot make a shared segment of %zu bytes: %s", size,
                     strerror(error));
}

static int over_quota(const struct memory *memory, size_t size)
{
    return aie__fail(AIE_OUT_OF_MEMORY,
                     "%zu more bytes of shared memory do not fit: this client holds %zu of its "
                     "%zu. Free buffers, or raise aie_client_config.quota",
                     size, memory->pool_size, memory->quota);
}

static int reserve(struct segment **dst, aie_client *client, size_t size)
{
    struct memory *memory = &client->memory;
    size = round_up(size, (size_t)sysconf(_SC_PAGESIZE));
    if (size > memory->quota - memory->pool_size)
        return over_quota(memory, size);
    int error, fd = memfd_create("inferd", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0)
        return cannot_make(size, errno);
    do /* With every page reserved now, running out is an error here and not a SIGBUS later. */
        error = posix_fallocate(fd, 0, (off_t)size);
    while (error == EINTR);
    if (error) {
        close(fd);
        return cannot_make(size, error);
    }
    TRY(aie__segment_map(dst, client, fd, size, PROT_READ | PROT_WRITE, MAP_SHARED));
    struct segment *segment = *dst, **end = &memory->pool;
    if (fcntl(fd, F_ADD_SEALS, SEALS) || !(segment->holes = malloc(sizeof(struct range)))) {
        error = errno;
        aie__segment_drop(client, segment);
        return cannot_make(size, error);
    }
    *segment->holes = (struct range){.end = size};
    while (*end)
        end = &(*end)->next;
    *end = segment;
    memory->pool_size += size;
    return AIE_SUCCESS;
}

void aie__pool_trim(aie_client *client, double now)
{
    for (struct segment **at = &client->memory.pool, *segment; (segment = *at);) {
        bool idle = segment->references == 1;
        if (idle && now >= segment->idle_since + IDLE_SECONDS) {
            *at = segment->next;
            client->memory.pool_size -= segment->size;
            aie__segment_drop(client, segment);
            continue;
        }
        if (idle)
            aie__wake_by(&client->loop, segment->idle_since + IDLE_SECONDS);
        at = &segment->next;
    }
}

static int grow(struct segment **dst, aie_client *client, size_t size)
{
    aie__pool_trim(client, INFINITY); /* idle segments are too small, or we would not be here */
    /* Growing by a quarter keeps the segments few, and halving does so near the quota. */
    size_t quarter = client->memory.pool_size / 4;
    size_t roomy = quarter > SMALLEST_SEGMENT ? quarter : SMALLEST_SEGMENT;
    for (; roomy > size; roomy /= 2)
        if (!reserve(dst, client, round_up(roomy, size)))
            return AIE_SUCCESS;
    return reserve(dst, client, size);
}

static bool take(struct range *dst, struct segment *segment, size_t size)
{
    for (struct range **at = &segment->holes, *hole; (hole = *at); at = &hole->next) {
        if (hole->end - hole->start < size)
            continue;
        *dst = (struct range){.start = hole->start, .end = hole->start + size};
        hole->start = dst->end;
        if (hole->start == hole->end) {
            *at = hole->next;
            free(hole);
        }
        return true;
    }
    return false;
}

static void put_back(struct segment *segment, struct range *range)
{
    struct range **at = &segment->holes;
    while (*at && (*at)->end < range->start)
        at = &(*at)->next;
    for (struct range *hole; (hole = *at) && hole->start <= range->end; free(hole)) {
        if (hole->start < range->start)
            range->start = hole->start;
        else
            range->end = hole->end;
        *at = hole->next;
    }
    range->next = *at;
    *at = range;
}

static int place(struct block *block, aie_client *client, size_t length)
{
    if (length > client->memory.quota)
        return over_quota(&client->memory, length);
    size_t size = round_up(length ? length : 1, ALIGNMENT);
    struct segment *segment = client->memory.pool;
    while (segment && !take(block->range, segment, size))
        segment = segment->next;
    if (!segment) {
        TRY(grow(&segment, client, size));
        take(block->range, segment, size);
    }
    segment->references++;
    block->segment = segment;
    block->data = segment->base + block->range->start;
    return AIE_SUCCESS;
}

int aie__block_shared(struct block **dst, aie_client *client, size_t length)
{
    struct block *block = malloc(sizeof *block);
    if (!block)
        return aie__no_memory();
    *block = (struct block){.references = 1, .length = length, .forks = forks_finished};
    block->range = malloc(sizeof *block->range);
    int code = block->range ? place(block, client, length) : aie__no_memory();
    if (code) {
        free(block->range);
        free(block);
        return code;
    }
    *dst = block;
    return AIE_SUCCESS;
}

int aie__block_private(struct block **dst, const void *bytes, size_t length)
{
    struct block *block = length > PTRDIFF_MAX ? NULL : malloc(sizeof *block + ALIGNMENT + length);
    if (!block)
        return aie__no_memory();
    char *data = (char *)(block + 1);
    data += -(uintptr_t)data % ALIGNMENT;
    *block = (struct block){.references = 1, .data = data, .length = length};
    if (bytes)
        memcpy(data, bytes, length);
    *dst = block;
    return AIE_SUCCESS;
}

int aie__block_result(struct block **dst, struct segment *segment, const struct part *part)
{
    if (part->offset > segment->size || part->length > segment->size - part->offset)
        return aie__fail(AIE_PROTOCOL_ERROR, "a result lies outside its segment");
    if (!(*dst = malloc(sizeof **dst)))
        return aie__no_memory();
    segment->references++;
    **dst = (struct block){.references = 1,
                           .data = segment->base + part->offset,
                           .length = (size_t)part->length,
                           .segment = segment,
                           .handle = part->handle,
                           .forks = forks_finished};
    return AIE_SUCCESS;
}

void aie__block_count(aie_client *client, struct block *block)
{
    block->counted = true;
    client->memory.live++;
    client->memory.live_bytes += block->length;
}

void aie__block_drop(aie_client *client, struct block *block)
{
    if (!block || --block->references)
        return;
    struct segment *segment = block->segment;
    if (block->counted) {
        client->memory.live--;
        client->memory.live_bytes -= block->length;
    }
    bool reusable = block->forks == forks_started;
    if (block->range) {
        if (reusable)
            put_back(segment, block->range);
        else
            free(block->range);
        segment->idle_since = aie__now();
        if (segment->references == 2) /* the pool's and this block's */
            aie__wake_by(&client->loop, segment->idle_since + IDLE_SECONDS);
    } else if (segment && segment->source == INFERD) {
        client->memory.result_bytes -= block->length;
        if (segment->origin)
            aie__link_free_result(segment->origin, block->handle, reusable);
    }
    if (segment)
        aie__segment_drop(client, segment);
    aie__payload_drop(client, &block->parts);
    free(block->visible_parts);
    free(block);
}
