/* For benchmarks/c_client.py: round_trip FOLDER ENGINE BYTES
 *
 * For each number on standard input, makes that many calls and prints their microseconds. */
#define _POSIX_C_SOURCE 200809L

#include <aie.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MAX_CALLS = 1000 };

static void check(int code)
{
    if (code) {
        fprintf(stderr, "%s\n", aie_last_error());
        exit(1);
    }
}

static double microseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

int main(int argc, char **argv)
{
    if (argc != 4)
        return 2;
    aie_client *client;
    aie_session *session;
    aie_data input, output;
    check(aie_client_init(&client, &(aie_client_config){.dir = argv[1]}));
    aie_session_config config = {.engine = argv[2]};
    check(aie_client_prepare_sync(&session, NULL, client, &config, NULL, 0));
    check(aie_alloc(&input, client, strtoul(argv[3], NULL, 10)));
    memset(input.data, 1, input.length);

    double times[MAX_CALLS];
    for (int count; scanf("%d", &count) == 1 && count <= MAX_CALLS;) {
        for (int i = 0; i < count; i++) {
            double start = microseconds();
            check(aie_client_process_sync(&output, session, &input, 0, 0));
            check(aie_free(client, &output));
            times[i] = microseconds() - start;
        }
        for (int i = 0; i < count; i++)
            printf("%.3f ", times[i]);
        puts("");
        fflush(stdout);
    }
    return aie_client_destroy(client);
}
