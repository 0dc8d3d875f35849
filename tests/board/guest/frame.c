/* Sends the DMA-BUF on its standard input to the probe, and prints the CRC-32 that comes back. */
#include <aie.h>
#include <err.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { CHECKSUM = 2 };

int main(void)
{
    aie_client *client;
    aie_session *session;
    aie_session_config config = {.engine = "probe"};
    aie_data frame, result;
    uint32_t sum;

    if (aie_client_init(&client, NULL) ||
        aie_client_prepare_sync(&session, NULL, client, &config, NULL, 0) ||
        aie_attach(&frame, client, 0) ||
        aie_client_process_sync(&result, session, &frame, CHECKSUM, 0))
        errx(1, "%s", aie_last_error());
    memcpy(&sum, result.data, sizeof sum);
    printf("%" PRIu32 "\n", sum);
    fflush(stdout);
    pause(); /* so that the worker's mapping can be seen */
}
