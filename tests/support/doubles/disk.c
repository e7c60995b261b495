// A disk that fills up or is read-only, for a machine that cannot mount one. Load it with LD_PRELOAD.
// It is the folder DISK_ROOT. The file DISK_ROOM holds its free bytes, shared by all processes; -1 is read-only.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static char root[PATH_MAX];
static volatile int64_t *room;

__attribute__((constructor)) static void start(void) {
  if (!getenv("DISK_ROOT")) return;
  snprintf(root, sizeof root, "%s/", getenv("DISK_ROOT"));
  int file = syscall(SYS_openat, AT_FDCWD, getenv("DISK_ROOM"), O_RDWR);
  room = mmap(NULL, sizeof *room, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
}

static int holds(const char *path) {
  char here[PATH_MAX] = "", whole[2 * PATH_MAX + 2];
  if (!room || (path[0] != '/' && !getcwd(here, sizeof here))) return 0;
  snprintf(whole, sizeof whole, "%s%s%s/", here, here[0] ? "/" : "", path);
  return strncmp(whole, root, strlen(root)) == 0;
}

static int refused(void) {
  errno = *room < 0 ? EROFS : ENOSPC;
  return -1;
}

static int cannot_make(const char *path) { return holds(path) && *room <= 0 && REAL(access)(path, F_OK) != 0; }

// How many of these bytes fit.
static size_t granted(int file, size_t size) {
  char link[64], path[PATH_MAX] = "";
  snprintf(link, sizeof link, "/proc/self/fd/%d", file);
  if (readlink(link, path, sizeof path - 1) < 0 || path[0] != '/' || !holds(path)) return size;
  int64_t left = *room, taken = left <= 0 ? 0 : (int64_t)size < left ? (int64_t)size : left;
  *room = left - taken;
  return taken;
}

ssize_t write(int file, const void *data, size_t size) {
  size_t fitting = granted(file, size);
  return size && !fitting ? refused() : REAL(write)(file, data, fitting);
}

// Python then copies with `write`.
ssize_t sendfile64(int to, int from, off64_t *offset, size_t size) {
  (void)to, (void)from, (void)offset, (void)size;
  errno = EINVAL;
  return -1;
}

int open64(const char *path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  int mode = va_arg(rest, int);
  va_end(rest);
  if ((flags & O_ACCMODE) != O_RDONLY && holds(path) && *room < 0) return refused();
  return flags & O_CREAT && cannot_make(path) ? refused() : REAL(open64)(path, flags, mode);
}

int mkdir(const char *path, mode_t mode) { return cannot_make(path) ? refused() : REAL(mkdir)(path, mode); }

int access(const char *path, int mode) {
  return mode & W_OK && holds(path) && *room < 0 ? refused() : REAL(access)(path, mode);
}

int statvfs64(const char *path, struct statvfs64 *facts) {
  int failed = REAL(statvfs64)(path, facts);
  if (!failed && holds(path) && *room < 0) facts->f_flag |= ST_RDONLY;
  return failed;
}
