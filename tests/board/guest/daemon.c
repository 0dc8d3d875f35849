/* The same as daemon.py. */
#include <aie.h>
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static size_t load(char *buffer, size_t size, const char *engine, const char *name)
{
    char path[256];
    snprintf(path, sizeof path, "/srv/cases/%s/%s", engine, name);
    FILE *file = fopen(path, "rb");
    if (!file)
        err(1, "%s", path);
    size_t length = fread(buffer, 1, size, file);
    if (!feof(file))
        errx(1, "%s is too large", path);
    fclose(file);
    return length;
}

static const char *call(aie_session *session, const char *engine)
{
    static char buffer[2 << 20];
    const aie_tensor_spec *spec = aie_session_info(session)->inputs;
    int64_t shape[8];
    for (int i = 0; i < spec->rank; i++)
        shape[i] = spec->shape[i] < 0 ? 1 : spec->shape[i];
    aie_tensor input = {.dtype = spec->dtype, .rank = spec->rank, .shape = shape};
    input.data = aie_bytes(buffer, load(buffer, sizeof buffer, engine, "input"));

    aie_tensors outputs;
    switch (aie_infer(&outputs, session, &input, 1, 0)) {
    case AIE_SUCCESS:
        break;
    case AIE_SA_SERVICE_EXCEPTION:
        return "ServiceDead";
    default:
        return aie_last_error();
    }
    size_t length = load(buffer, sizeof buffer, engine, "expected"), at = 0;
    for (size_t i = 0; i < outputs.count; i++) {
        const aie_data *output = &outputs.items[i].data;
        if (output->length > length - at || memcmp(output->data, buffer + at, output->length))
            return "wrong";
        at += output->length;
    }
    return at == length ? "right" : "wrong";
}

int main(int argc, char **argv)
{
    aie_client *client;
    aie_session *sessions[argc];
    if (aie_client_init(&client, &(aie_client_config){.timeout = 300}))
        errx(1, "%s", aie_last_error());
    for (int i = 1; i < argc; i++) {
        aie_session_config config = {.engine = argv[i]};
        if (aie_client_prepare_sync(&sessions[i], NULL, client, &config, NULL, 0))
            errx(1, "%s", aie_last_error());
    }
    for (int i = 1;; i = i % (argc - 1) + 1) {
        printf("%s %s\n", argv[i], call(sessions[i], argv[i]));
        fflush(stdout);
        usleep(200000);
    }
}
