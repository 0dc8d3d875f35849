/* Buffers that are a caller's descriptor, such as a camera's frame. */
#include <errno.h>
#include <fcntl.h>
#include <linux/dma-buf.h>
#include <linux/magic.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "client.h"

/* Reading a hole could fault, so a memfd's pages are reserved now, if its seals allow that. */
static bool is_reserved(int fd, struct stat file)
{
    return file.st_blocks * 512 >= file.st_size || !fallocate(fd, 0, 0, file.st_size);
}

static int examine(enum source *source, size_t *size, int fd)
{
    struct stat file;
    struct statfs system;
    if (fstat(fd, &file) || fstatfs(fd, &system))
        return aie__fail(AIE_INVALID_PARAM, "cannot attach descriptor %d: %s", fd, strerror(errno));
    bool dma_buf = system.f_type == DMA_BUF_MAGIC;
    if (!(dma_buf || S_ISREG(file.st_mode)) || (fcntl(fd, F_GETFL) & O_ACCMODE) == O_WRONLY)
        return aie__fail(AIE_INVALID_PARAM,
                         "descriptor %d is not a DMA-BUF, a memfd or a file that can be read", fd);
    if (!file.st_size || (uint64_t)file.st_size > PTRDIFF_MAX)
        return aie__fail(AIE_INVALID_PARAM, "cannot attach descriptor %d, which has %lld bytes", fd,
                         (long long)file.st_size);
    int seals = system.f_type == TMPFS_MAGIC ? fcntl(fd, F_GET_SEALS) : 0;
    bool sealed = seals > 0 && seals & F_SEAL_SHRINK && is_reserved(fd, file);
    *source = dma_buf ? CALLERS_DMA_BUF : sealed ? CALLERS_SEALED : CALLERS_SHRINKABLE;
    *size = (size_t)file.st_size;
    return AIE_SUCCESS;
}

int aie_attach(aie_data *dst, aie_client *client, int fd)
{
    enum source source = INFERD;
    size_t size = 0;
    struct segment *segment;
    struct block *block;
    REQUIRE(dst);
    *dst = (aie_data){0};
    TRY(aie__check_client(client));
    TRY(examine(&source, &size, fd));
    TRY(aie__check_room("an attached buffer"));
    if ((fd = fcntl(fd, F_DUPFD_CLOEXEC, 0)) < 0)
        return aie__no_descriptor();
    /* Linux before 6.7 maps a memfd with F_SEAL_WRITE only privately. It shows the same pages. */
    int flags = source == CALLERS_DMA_BUF ? MAP_SHARED : MAP_PRIVATE;
    TRY(aie__segment_map(&segment, client, fd, size, PROT_READ, flags));
    segment->source = source;
    int code = aie__block_result(&block, segment, &(struct part){.length = size});
    aie__segment_drop(client, segment);
    TRY(code);
    aie__block_count(client, block);
    return aie__publish(dst, client, block);
}

static int read_file(char *dst, int fd, off_t offset, size_t length)
{
    for (size_t done = 0; done < length;) {
        ssize_t count = pread(fd, dst + done, length - done, offset + (off_t)done);
        if (count > 0)
            done += (size_t)count;
        else if (!count || errno != EINTR)
            return aie__fail(AIE_INVALID_PARAM, "cannot read %zu bytes of an attached buffer: %s",
                             length, count ? strerror(errno) : "it has shrunk");
    }
    return AIE_SUCCESS;
}

/* The kernel wants a DMA-BUF's reader to say when it starts and ends, for the caches. */
static void sync_reading(int fd, uint64_t step)
{
    struct dma_buf_sync sync = {step | DMA_BUF_SYNC_READ};
    while (ioctl(fd, DMA_BUF_IOCTL_SYNC, &sync) && (errno == EINTR || errno == EAGAIN))
        continue;
}

int aie__span_read(void *dst, struct span span)
{
    const struct segment *segment = span.block ? span.block->segment : NULL;
    enum source source = segment ? segment->source : INFERD;
    if (source == CALLERS_SHRINKABLE)
        return read_file(dst, segment->fd, span.data - segment->base, span.length);
    if (source == CALLERS_DMA_BUF)
        sync_reading(segment->fd, DMA_BUF_SYNC_START);
    if (span.length)
        memcpy(dst, span.data, span.length);
    if (source == CALLERS_DMA_BUF)
        sync_reading(segment->fd, DMA_BUF_SYNC_END);
    return AIE_SUCCESS;
}
