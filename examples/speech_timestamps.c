/* Prints the start and end, in seconds, of each stretch of speech in a WAV file, using Silero VAD.
 *
 *     lstmc compile silero_vad.onnx -o vad.o --constant sr=16000 --carry state=stateN \
 *         --shape input=1,576 --shape state=2,1,128
 *     cc -I. speech_timestamps.c vad.o -o speech_timestamps
 *     ./speech_timestamps speech.wav
 *
 * The model is in the silero-vad Python package. The file must be 16-bit mono PCM at 16 kHz.
 */
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include "vad.h"

enum {
    RATE = 16000,
    FRAME = 512,                          /* new samples in each call */
    CONTEXT = vad_IN_input_COUNT - FRAME, /* samples repeated from the call before */
    SHORTEST_SPEECH = RATE / 4,
    SHORTEST_PAUSE = RATE / 10
};

/* Speech starts at the first probability, and a pause below the second. */
static const float STARTS = 0.5f, STOPS = 0.35f;

static uint32_t little_endian(const unsigned char *bytes, int count) {
    uint32_t value = 0;
    while (count--) value = value << 8 | bytes[count];
    return value;
}

/* Moves to the first sample and gives the number of samples, or -1 for any other kind of file. */
static int64_t read_wav_header(FILE *file) {
    unsigned char bytes[16];
    int suitable = 0;
    if (fread(bytes, 12, 1, file) != 1 || memcmp(bytes, "RIFF", 4) || memcmp(bytes + 8, "WAVE", 4)) return -1;
    while (fread(bytes, 8, 1, file) == 1) {
        int64_t size = little_endian(bytes + 4, 4);
        if (!memcmp(bytes, "data", 4)) return suitable ? size / 2 : -1;
        if (!memcmp(bytes, "fmt ", 4) && size >= 16 && fread(bytes, 16, 1, file) == 1) {
            uint32_t encoding = little_endian(bytes, 2), channels = little_endian(bytes + 2, 2);
            uint32_t rate = little_endian(bytes + 4, 4), bits = little_endian(bytes + 14, 2);
            suitable = encoding == 1 && channels == 1 && rate == RATE && bits == 16;
            size -= 16;
        }
        if (fseek(file, (long)(size + size % 2), SEEK_CUR)) break;
    }
    return -1;
}

/* Slides the window on by one frame, padding with silence, and gives the number of samples read. */
static size_t read_frame(FILE *file, int64_t remaining, float *window) {
    unsigned char bytes[2 * FRAME];
    size_t count = fread(bytes, 2, remaining < FRAME ? (size_t)remaining : (size_t)FRAME, file);
    memmove(window, window + FRAME, CONTEXT * sizeof *window);
    for (size_t i = 0; i < FRAME; i++)
        window[CONTEXT + i] = i < count ? (int16_t)little_endian(bytes + 2 * i, 2) / 32768.0f : 0.0f;
    return count;
}

static void report(int64_t start, int64_t end) {
    if (end - start > SHORTEST_SPEECH) printf("%.3f %.3f\n", (double)start / RATE, (double)end / RATE);
}

static int print_speech(FILE *file, int64_t samples) {
    static unsigned char workspace[vad_WORKSPACE_SIZE];
    float window[vad_IN_input_COUNT] = {0}, state[vad_IN_state_COUNT] = {0}, probability;
    int64_t now = 0, start = -1, pause = -1;
    for (size_t count; (count = read_frame(file, samples - now, window)) > 0; now += (int64_t)count) {
        int status = vad_run(window, state, &probability, state, workspace);
        if (status != vad_OK) return status;
        if (probability >= STARTS) {
            if (start < 0) start = now;
            pause = -1;
        } else if (start >= 0 && probability < STOPS) {
            if (pause < 0) pause = now;
            if (now - pause >= SHORTEST_PAUSE) {
                report(start, pause);
                start = -1;
            }
        }
    }
    if (start >= 0) report(start, now);
    return vad_OK;
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fprintf(stderr, "usage: %s FILE.wav\n", argv[0]);
        return 2;
    }
    FILE *file = fopen(argv[1], "rb");
    if (!file) {
        perror(argv[1]);
        return 2;
    }
    int64_t samples = read_wav_header(file);
    int status = samples < 0 ? vad_OK : print_speech(file, samples);
    fclose(file);
    if (samples < 0) fprintf(stderr, "%s is not a WAV file of 16-bit mono PCM at 16 kHz\n", argv[1]);
    if (status != vad_OK) fprintf(stderr, "the model failed with error %d\n", status);
    return samples < 0 ? 2 : status != vad_OK;
}
