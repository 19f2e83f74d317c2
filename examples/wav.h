/* Reads and writes WAV files of 16-bit mono PCM at 16 kHz, for the examples. */
#include <stdint.h>
#include <stdio.h>
#include <string.h>

enum { RATE = 16000 };

static inline uint32_t little_endian(const unsigned char *bytes, int count) {
    uint32_t value = 0;
    while (count--) value = value << 8 | bytes[count];
    return value;
}

/* Moves to the first sample and gives the number of samples, or -1 for any other kind of file. */
static inline int64_t read_wav_header(FILE *file) {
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

/* Reads up to `most` samples, of the `remaining` that the file has, and gives their number. */
static inline size_t read_samples(FILE *file, int64_t remaining, float *samples, size_t most) {
    unsigned char bytes[2];
    size_t count = 0;
    while (count < most && (int64_t)count < remaining && fread(bytes, 2, 1, file) == 1)
        samples[count++] = (int16_t)little_endian(bytes, 2) / 32768.0f;
    return count;
}

static inline void put_little_endian(FILE *file, uint32_t value, int count) {
    for (; count--; value >>= 8) fputc((int)(value & 255), file);
}

static inline void write_wav_header(FILE *file, int64_t samples) {
    const uint32_t format[] = {16, 1 | 1 << 16, RATE, 2 * RATE, 2 | 16 << 16}; /* PCM, 1 channel, 2 bytes, 16 bits */
    fputs("RIFF", file);
    put_little_endian(file, (uint32_t)(36 + 2 * samples), 4);
    fputs("WAVEfmt ", file);
    for (int i = 0; i < 5; i++) put_little_endian(file, format[i], 4);
    fputs("data", file);
    put_little_endian(file, (uint32_t)(2 * samples), 4);
}

static inline void write_samples(FILE *file, const float *samples, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        float level = samples[i] * 32768.0f + (samples[i] < 0 ? -0.5f : 0.5f);
        put_little_endian(file, (uint16_t)(int16_t)(level > 32767 ? 32767 : level > -32768 ? level : -32768), 2);
    }
}
