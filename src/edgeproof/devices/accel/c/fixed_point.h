/* The fixed-point arithmetic of LiteRT's reference kernels. A fraction has 31 bits unless a comment says otherwise. */
#ifndef EDGEPROOF_FIXED_POINT_H
#define EDGEPROOF_FIXED_POINT_H

#include <math.h>
#include <stdint.h>

static inline int64_t clamp(int64_t value, int64_t low, int64_t high) {
  return value < low ? low : value > high ? high : value;
}

/* value / 2^bits, with ties away from zero. */
static inline int64_t shift_away(int64_t value, int bits) {
  int64_t half = bits ? (int64_t)1 << (bits - 1) : 0;
  return value < 0 ? -((half - value) >> bits) : (value + half) >> bits;
}

/* value / 2^bits, with ties upward. */
static inline int64_t shift_up(int64_t value, int bits) { return (value + ((int64_t)1 << (bits - 1))) >> bits; }

static inline int64_t times(int64_t value, int64_t fraction) { return shift_up(value * fraction, 31); }

/* A scale of 1 or more shifts left first, in 32 bits. */
static inline int64_t raised(int32_t value, int shift) { return (int32_t)((uint32_t)value << (shift > 0 ? shift : 0)); }

static inline int64_t scale_twice(int32_t value, int64_t multiplier, int shift) {
  return shift_away(times(raised(value, shift), multiplier), shift < 0 ? -shift : 0);
}

/* scale is about multiplier * 2^(shift - 31). */
static inline void split_scale(double scale, int32_t *multiplier, int32_t *shift) {
  int exponent;
  int64_t fraction = llround(ldexp(frexp(scale, &exponent), 31));
  if (fraction == (int64_t)1 << 31) fraction /= 2, exponent++;
  *multiplier = exponent < -31 ? 0 : (int32_t)fraction;
  *shift = exponent < -31 ? 0 : exponent;
}

/* For 0 <= x < 1, by three of Newton's steps from 48/17 - 32/17 d. The guess has 29 bits of fraction. */
static inline int64_t one_over_one_plus(int64_t x) {
  int64_t half = (x + INT32_MAX + 1) / 2, guess = 1515870810 + times(half, -1010580540);
  for (int step = 0; step < 3; step++) guess += 4 * times(guess, (1 << 29) - times(half, guess));
  return clamp(2 * guess, 0, INT32_MAX);
}

#endif
