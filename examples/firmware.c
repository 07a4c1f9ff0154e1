/* Firmware in C talks to a running `fedward gateway` through its Unix socket.
 *
 *     cc -o firmware firmware.c && ./firmware state/gateway.sock
 *
 * It submits a synthetic port scan, and prints the first incident that comes back. A scan that
 * joins an open incident may cause no event: it then prints the head of the review queue.
 */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/un.h>
#include <time.h>

/* Prints the next line that starts with `prefix`. Returns 0 if the gateway falls silent first. */
static int print_next(FILE *events, const char *prefix) {
    char *line = NULL;
    size_t room = 0;
    int found = 0;
    clearerr(events);
    while (!found && getline(&line, &room, events) > 0) {
        found = strncmp(line, prefix, strlen(prefix)) == 0;
    }
    if (found) {
        fputs(line, stdout);
    }
    free(line);
    return found;
}

int main(int argc, char **argv) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (argc != 2 || strlen(argv[1]) >= sizeof address.sun_path) {
        fprintf(stderr, "usage: %s SOCKET\n", argv[0]);
        return 2;
    }
    strcpy(address.sun_path, argv[1]);
    int gateway = socket(AF_UNIX, SOCK_STREAM, 0);
    if (connect(gateway, (struct sockaddr *)&address, sizeof address) != 0) {
        perror(argv[1]);
        return 1;
    }

    dprintf(gateway, "{\"command\": \"subscribe\"}\n");
    for (int port = 1; port <= 500; port++) {
        dprintf(gateway,
                "{\"ts\": %lld.%03d, \"duration\": 0, \"proto\": \"tcp\","
                " \"src_ip\": \"10.20.1.12\", \"src_port\": 40000,"
                " \"dst_ip\": \"10.20.0.13\", \"dst_port\": %d,"
                " \"src_packets\": 1, \"src_bytes\": 44, \"dst_packets\": 0, \"dst_bytes\": 0}\n",
                (long long)time(NULL), port, port);
    }

    /* Each line is a JSON object whose first key is "type". */
    struct timeval patience = {.tv_sec = 3};
    setsockopt(gateway, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    FILE *events = fdopen(gateway, "r");
    int found = print_next(events, "{\"type\":\"incident\"");
    if (!found) {
        dprintf(gateway, "{\"command\": \"list\", \"most\": 1}\n");
        found = print_next(events, "{\"type\":\"cases\"");
    }
    fclose(events);
    return !found;
}
