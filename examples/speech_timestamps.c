/* Prints the start and end, in seconds, of each stretch of speech in a WAV file, using Silero VAD.
 *
 *     lstmc compile silero_vad.onnx -o vad.o --constant sr=16000 --carry state=stateN \
 *         --shape input=1,576 --shape state=2,1,128
 *     cc -I. speech_timestamps.c vad.o -o speech_timestamps
 *     ./speech_timestamps speech.wav
 *
 * The model is in the silero-vad Python package. The file must be 16-bit mono PCM at 16 kHz.
 */
#include "vad.h"
#include "wav.h"

enum {
    FRAME = 512,                          /* new samples in each call */
    CONTEXT = vad_IN_input_COUNT - FRAME, /* samples repeated from the call before */
    SHORTEST_SPEECH = RATE / 4,
    SHORTEST_PAUSE = RATE / 10
};

/* Speech starts at the first probability, and a pause below the second. */
static const float STARTS = 0.5f, STOPS = 0.35f;

/* Slides the window on by one frame, padding with silence, and gives the number of samples read. */
static size_t read_frame(FILE *file, int64_t remaining, float *window) {
    memmove(window, window + FRAME, CONTEXT * sizeof *window);
    memset(window + CONTEXT, 0, FRAME * sizeof *window);
    return read_samples(file, remaining, window + CONTEXT, FRAME);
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
