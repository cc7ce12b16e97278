// A raw TCP echo and its client: the least that receiving a request and sending a reply can cost.
//
//     echo serve PORT BYTES IN_FLIGHT
//     echo load PORT BYTES IN_FLIGHT COUNT SECONDS
//
// Like any service, it answers a message only when the whole of it has come.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { PATIENCE_MS = 30000, HUGE_PAGE = 2 << 20, SEGMENT = 64 << 10, FRAME = 512 << 10 };

// A buffer that is not aligned to a page can double the cost of the kernel's copies.
static void *pages(size_t bytes) {
  size_t rounded = (bytes / HUGE_PAGE + 1) * HUGE_PAGE;
  void *block = aligned_alloc(HUGE_PAGE, rounded);
  if (!block) err(1, "allocating");
  madvise(block, rounded, MADV_HUGEPAGE);
  return block;
}

static void enable(int socket, int level, int option) {
  int on = 1;
  if (setsockopt(socket, level, option, &on, sizeof on)) err(1, "setsockopt");
}

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

// Sleeps until much of a large message has come, as tensorsplice does for a large frame.
static ssize_t receive(int peer, char *place, size_t room, size_t missing, int *mark) {
  int wanted = missing < SEGMENT ? 1 : least(missing, FRAME);
  if (wanted != *mark) {
    *mark = wanted;
    if (setsockopt(peer, SOL_SOCKET, SO_RCVLOWAT, mark, sizeof *mark)) err(1, "setsockopt");
  }
  if (wanted > 1) poll(&(struct pollfd){peer, POLLIN, 0}, 1, -1);
  return recv(peer, place, room, wanted > 1 ? MSG_DONTWAIT : 0);
}

static void echo(int peer, char *buffer, size_t bytes, size_t capacity) {
  size_t held = 0;
  int mark = 1;
  for (ssize_t got; (got = receive(peer, buffer + held, capacity - held, bytes - held, &mark)) > 0;) {
    held += got;
    size_t whole = held - held % bytes;
    if (whole == 0) continue;
    if (send(peer, buffer, whole, MSG_NOSIGNAL) != (ssize_t)whole) return;
    held -= whole;
    memmove(buffer, buffer + whole, held);
  }
}

static void serve(struct sockaddr_in address, size_t bytes, size_t in_flight) {
  int listener = socket(AF_INET, SOCK_STREAM, 0);
  enable(listener, SOL_SOCKET, SO_REUSEADDR);
  if (bind(listener, (void *)&address, sizeof address) || listen(listener, 8)) err(1, "listening");
  char *buffer = pages(bytes * in_flight);
  for (int peer; (peer = accept(listener, NULL, NULL)) >= 0; close(peer)) {
    enable(peer, IPPROTO_TCP, TCP_NODELAY);
    echo(peer, buffer, bytes, bytes * in_flight);
  }
  err(1, "accepting");
}

// The bytes that a call on a non-blocking socket moved.
static size_t moved(ssize_t result) {
  if (result == 0) errx(1, "the server hung up");
  if (result < 0 && errno != EAGAIN) err(1, "talking to the server");
  return result < 0 ? 0 : result;
}

static int ascending(const void *left, const void *right) {
  double a = *(const double *)left, b = *(const double *)right;
  return (a > b) - (a < b);
}

static void load(struct sockaddr_in address, size_t bytes, size_t in_flight, size_t count,
                 double seconds) {
  int server = socket(AF_INET, SOCK_STREAM, 0);
  if (connect(server, (void *)&address, sizeof address)) err(1, "connecting");
  enable(server, IPPROTO_TCP, TCP_NODELAY);
  // Messages are sent from one ring and come back to the same place in another.
  size_t ring = bytes * in_flight;
  char *out = pages(ring), *in = pages(ring);
  for (size_t at = 0; at < ring; at++) out[at] = (at * 0x9E3779B97F4A7C15u) >> 56;
  // Each holds when its call started, and then how long it took.
  double *times = pages(count * sizeof *times), start = now();
  size_t started = 0, finished = 0, sent = 0, received = 0;
  for (;;) {
    double time = now();
    for (; finished < received / bytes; finished++) times[finished] = time - times[finished];
    size_t allowed = time - start < seconds ? least(count, finished + in_flight) : started;
    while (started < allowed) times[started++] = time;
    if (finished == started) break;
    size_t unsent = least(started * bytes - sent, ring - sent % ring);
    if (unsent) sent += moved(send(server, out + sent % ring, unsent, MSG_DONTWAIT | MSG_NOSIGNAL));
    struct pollfd wait = {server, POLLIN | (sent < started * bytes ? POLLOUT : 0), 0};
    if (poll(&wait, 1, PATIENCE_MS) <= 0) errx(1, "the server does not answer");
    size_t at = received % ring, got = moved(recv(server, in + at, ring - at, MSG_DONTWAIT));
    if (memcmp(in + at, out + at, got)) errx(1, "a reply has a wrong byte");
    received += got;
  }
  double elapsed = now() - start;
  qsort(times, finished, sizeof *times, ascending);
  printf("{\"requests\": %zu, \"errors\": 0, \"requests_per_second\": %g, ", finished,
         finished / elapsed);
  printf("\"p50_seconds\": %g, \"p99_seconds\": %g}\n", times[finished / 2],
         times[finished * 99 / 100]);
}

int main(int count, char **words) {
  int serving = count == 5 && !strcmp(words[1], "serve");
  if (!serving && !(count == 7 && !strcmp(words[1], "load"))) {
    errx(2, "usage: echo serve PORT BYTES IN_FLIGHT | load PORT BYTES IN_FLIGHT COUNT SECONDS");
  }
  struct sockaddr_in address = {.sin_family = AF_INET,
                                .sin_port = htons(atoi(words[2])),
                                .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  if (serving) serve(address, atol(words[3]), atol(words[4]));
  load(address, atol(words[3]), atol(words[4]), atol(words[5]), atof(words[6]));
}
