/* Cleans a WAV file in blocks of 480 samples, as an audio callback would, and reports the delay and the load.
 *
 *     python denoise.py gtcrn.onnx denoiser.o
 *     cc -O2 -I. denoise.c denoiser.o -o denoise
 *     ./denoise noisy.wav clean.wav
 *
 * The file must be 16-bit mono PCM at 16 kHz.
 */
#include <stdlib.h>
#include <time.h>

#include "denoiser.h"
#include "wav.h"

/* The last block of results may be longer than the others. */
enum { BLOCK = 480, LONGEST = BLOCK > denoiser_FLUSH_STEPS ? BLOCK : denoiser_FLUSH_STEPS };

static int denoise(FILE *in, int64_t samples, FILE *out, void *state) {
    static float noisy[BLOCK], clean[denoiser_OUT_output_COUNT(LONGEST)];
    int64_t taken = 0, given = 0, ready;
    clock_t spent = 0;
    size_t count;
    int status = denoiser_reset(state, BLOCK);
    write_wav_header(out, samples);
    do {
        count = read_samples(in, samples - taken, noisy, BLOCK);
        clock_t start = clock();
        if (status == denoiser_OK)
            status = count ? denoiser_step(state, (int64_t)count, noisy, clean, &ready)
                           : denoiser_flush(state, LONGEST, clean, &ready);
        spent += clock() - start;
        if (status != denoiser_OK) return status;
        write_samples(out, clean, ready);
        taken += (int64_t)count;
        given += ready;
    } while (count);
    rewind(out); /* the input may have been shorter than its header said */
    write_wav_header(out, given);
    printf("delay: %d samples, %.1f ms\n", denoiser_DELAY, 1000.0 * denoiser_DELAY / RATE);
    if (taken) printf("load: %.2f%% of real time\n", 100.0 * (double)spent / CLOCKS_PER_SEC * RATE / (double)taken);
    return denoiser_OK;
}

static int fail(const char *subject, const char *problem) {
    fprintf(stderr, "%s: %s\n", subject, problem);
    return 1;
}

int main(int argc, char **argv) {
    if (argc != 3) return fail("usage", "denoise NOISY.wav CLEAN.wav");
    FILE *in = fopen(argv[1], "rb"), *out = fopen(argv[2], "rb");
    if (out) return fail(argv[2], "it exists already");
    int64_t samples = in ? read_wav_header(in) : -1;
    if (samples < 0) return fail(argv[1], "not a WAV file of 16-bit mono PCM at 16 kHz");
    if (!(out = fopen(argv[2], "wb"))) return fail(argv[2], "cannot be written");
    void *state = malloc(denoiser_state_size(BLOCK)); /* the only allocation */
    int status = denoise(in, samples, out, state), is_written = !ferror(out);
    free(state);
    fclose(in);
    if (fclose(out) == 0 && is_written && status == denoiser_OK) return 0;
    remove(argv[2]);
    if (status == denoiser_ERROR_LENGTH) return fail(argv[1], "too short for one frame");
    return status == denoiser_OK ? fail(argv[2], "cannot be written") : fail(argv[1], "the model failed");
}
