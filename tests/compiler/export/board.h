/* All that the tests' C driver needs on an MPS2 board under QEMU, which has no system and no C library.
 * The input and the output are files, reached by semihosting. */
#include <stddef.h>
#include <stdint.h>

enum { stdin, stdout };
enum { OPEN = 0x01, WRITE = 0x05, READ_FILE = 0x06, EXIT = 0x20, APPLICATION_EXIT = 0x20026 };
#define HEAP 0x20010000u /* the stack is below */

int main(void);
static uintptr_t files[2], heap = HEAP;

static uintptr_t host(uintptr_t operation, uintptr_t a, uintptr_t b, uintptr_t c) {
    uintptr_t block[] = {a, b, c};
    register uintptr_t r0 __asm__("r0") = operation;
    register uintptr_t *r1 __asm__("r1") = block;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
    return r0;
}

static inline void *malloc(size_t size) {
    uintptr_t start = heap;
    heap += (size + 7) & ~7u;
    return (void *)start;
}

static inline void *memset(void *data, int byte, size_t size) {
    while (size--) ((char *)data)[size] = (char)byte;
    return data;
}

#define fread(data, one, size, file) ((size) - host(READ_FILE, files[file], (uintptr_t)(data), size))
#define fwrite(data, one, size, file) host(WRITE, files[file], (uintptr_t)(data), size)

static void fault(void) { host(EXIT, APPLICATION_EXIT, 102, 0); }

void reset(void) {
    *(volatile uint32_t *)0xE000ED88 |= 0xF << 20; /* turns the FPU on */
    __asm__ volatile("dsb; isb");
    files[stdin] = host(OPEN, (uintptr_t)"input", 1, 5);
    files[stdout] = host(OPEN, (uintptr_t)"output", 5, 6);
    host(EXIT, APPLICATION_EXIT, (uintptr_t)main(), 0);
}

__attribute__((section(".vectors"), used)) static void (*const vectors[])(void) = {(void (*)(void))HEAP, reset, fault, fault};
