/* Runs a compiled model once: the frames come from the file `input`, and the results go to the file `output`. */
#include "model.h"

static model_state state;
static uint32_t x[FRAMES * (size_t)MODEL_INPUT_SIZE];
static float y[RESULTS * (size_t)MODEL_OUTPUT_SIZE];

static int run(void) {
#ifdef MODEL_WORK_SIZE
    static float work[MODEL_WORK_SIZE(FRAMES) + 1];
    return model_run(&state, (const void *)x, y, FRAMES, work);
#else /* The first frame is a step of its own, and a reset takes back the one before it. */
    model_step(&state, (const void *)(x + MODEL_INPUT_SIZE), y);
    model_reset(&state);
    return model_step(&state, (const void *)x, y) ||
           model_run(&state, (const void *)(x + MODEL_INPUT_SIZE), y + MODEL_OUTPUT_SIZE, FRAMES - 1);
#endif
}

#if __STDC_HOSTED__
#include <stdio.h>

int main(void) {
    FILE *input = fopen("input", "rb"), *output = fopen("output", "wb");
    return fread(x, sizeof x, 1, input) != 1 || run() || fwrite(y, sizeof y, 1, output) != 1 || fclose(output);
}

#else /* Without a C library, the emulator does the reading and writing, by Arm's semihosting calls. */
enum { OPEN = 1, WRITE = 5, READ = 6, EXIT = 0x20, TO_READ = 1, TO_WRITE = 5, FINISHED = 0x20026 };

#if defined(__riscv)
#define CALL ".option push\n.balign 16\n.option norvc\nslli x0, x0, 0x1f\nebreak\nsrai x0, x0, 7\n.option pop"
#define REGISTER(number) "a" #number
#elif defined(__aarch64__)
#define CALL "hlt 0xf000"
#define REGISTER(number) "x" #number
#elif __ARM_ARCH_PROFILE == 'M'
#define CALL "bkpt 0xab"
#define REGISTER(number) "r" #number
#else
#define CALL "svc 0x123456"
#define REGISTER(number) "r" #number
#endif

static uintptr_t host(uintptr_t operation, uintptr_t first, uintptr_t second, uintptr_t third) {
    volatile uintptr_t block[3] = {first, second, third};
    register uintptr_t result __asm__(REGISTER(0)) = operation;
    register volatile uintptr_t *arguments __asm__(REGISTER(1)) = block;
    __asm__ volatile(CALL : "+r"(result) : "r"(arguments) : "memory");
    return result;
}

void _start(void) {
#if __ARM_ARCH_PROFILE == 'M'
    *(volatile uint32_t *)0xE000ED88 = 0xFu << 20; /* switches the floating-point unit on */
#endif
    uintptr_t input = host(OPEN, (uintptr_t)"input", TO_READ, 5), output = host(OPEN, (uintptr_t)"output", TO_WRITE, 6);
    int failed = host(READ, input, (uintptr_t)x, sizeof x) || run() || host(WRITE, output, (uintptr_t)y, sizeof y);
    host(EXIT, FINISHED, failed, 0);
}

#if __ARM_ARCH_PROFILE == 'M'
static void fault(void) { host(EXIT, FINISHED, 1, 0); }
/* The board's memory starts at 0x60000000, and the stack at the end of its first 256 MiB. */
__attribute__((section(".vectors"), used)) static const void *const vectors[] = {(void *)0x70000000, _start, fault, fault};
#endif
#endif
