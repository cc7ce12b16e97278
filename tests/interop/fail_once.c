// Loaded into the server, makes its first large read fail with EIO.
#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>

ssize_t read(int file, void *bytes, size_t count) {
  static int has_failed;
  if (count >= 100000 && !has_failed) {
    has_failed = 1;
    errno = EIO;
    return -1;
  }
  return syscall(SYS_read, file, bytes, count);
}
