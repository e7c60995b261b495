/* Preloaded, it hides AVX-512, AVX-VNNI and AMX from a process, so that every library chooses its AVX2 kernels.
 * It needs Linux on a CPU that can trap CPUID: `cpuid_fault` in /proc/cpuinfo. */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <dlfcn.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The bits of leaf 7 that stand for those features. */
static const uint32_t IN_EBX = 0xDC230000, IN_ECX = 0x00005842, IN_EDX = 0x03C0010C, IN_EAX_OF_SUBLEAF_1 = 0x30;

static int real_sigaction(int number, const struct sigaction *action, struct sigaction *old) {
  return ((int (*)(int, const struct sigaction *, struct sigaction *))dlsym(RTLD_NEXT, "sigaction"))(number, action,
                                                                                                     old);
}

/* Python's faulthandler would take the signal over. */
int sigaction(int number, const struct sigaction *action, struct sigaction *old) {
  return real_sigaction(number, number == SIGSEGV ? NULL : action, old);
}

static void answer(int number, siginfo_t *info, void *context) {
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
  if (info->si_code != SI_KERNEL || memcmp((void *)registers[REG_RIP], "\x0f\xa2", 2)) abort();
  uint32_t leaf = registers[REG_RAX], subleaf = registers[REG_RCX], a, b, c, d;
  syscall(SYS_arch_prctl, ARCH_SET_CPUID, 1);
  __cpuid_count(leaf, subleaf, a, b, c, d);
  syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0);
  if (leaf == 7 && subleaf == 0) b &= ~IN_EBX, c &= ~IN_ECX, d &= ~IN_EDX;
  if (leaf == 7 && subleaf == 1) a &= ~IN_EAX_OF_SUBLEAF_1, d = 0;
  registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
  registers[REG_RIP] += 2;
}

__attribute__((constructor)) static void start(void) {
  real_sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = answer, .sa_flags = SA_SIGINFO}, NULL);
  if (syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0)) abort();
}
