// A fast Fourier transform in float32, in Stockham's order, which needs no reversal of digits.
//
// Tiles.     A block takes kRows signals, which go back and forth between two buffers in shared
//            memory, once for each factor of kLength.
// Barriers.  One after each such pass.
//
// If kIsHalved, a real signal is taken as a complex one of half the length, whose spectrum is then
// taken apart.
//
// Left open: kPoints, kLength, kSamples, kParts, kResults, kResultParts, kIsInverse, kIsOnesided,
// kIsHalved, kRows, kThreads.
#pragma once

namespace fuseline::cuda {

struct alignas(8) Complex {
  float real = 0;
  float imaginary = 0;

  __device__ Complex operator+(Complex b) const { return {real + b.real, imaginary + b.imaginary}; }
  __device__ Complex operator-(Complex b) const { return {real - b.real, imaginary - b.imaginary}; }
  __device__ Complex operator*(Complex b) const {
    return {real * b.real - imaginary * b.imaginary, real * b.imaginary + imaginary * b.real};
  }
  __device__ Complex operator*(float factor) const { return {real * factor, imaginary * factor}; }
  __device__ Complex conjugate() const { return {real, -imaginary}; }
  // A quarter of a turn, in the transform's direction.
  __device__ Complex turned() const {
    return kIsInverse ? Complex{-imaginary, real} : Complex{imaginary, -real};
  }
};

template <int kOrder>
__device__ __forceinline__ Complex root_of_unity(int power) {
  Complex root;
  sincospif(power * ((kIsInverse ? 2.0F : -2.0F) / kOrder), &root.imaginary, &root.real);
  return root;
}

__device__ constexpr int next_radix(int rest) {
  int radix = rest % 4 == 0 ? 4 : 2;
  while (rest % radix != 0) ++radix;
  return radix;
}

// The transform of kRadix values, which go to `to` at a distance of kStride.
template <int kRadix, int kStride>
__device__ __forceinline__ void butterfly(const Complex (&x)[kRadix], Complex* to) {
  if constexpr (kRadix == 2) {
    to[0] = x[0] + x[1];
    to[kStride] = x[0] - x[1];
  } else if constexpr (kRadix == 4) {
    const Complex quarter = (x[1] - x[3]).turned();
    to[0] = (x[0] + x[2]) + (x[1] + x[3]);
    to[kStride] = (x[0] - x[2]) + quarter;
    to[2 * kStride] = (x[0] + x[2]) - (x[1] + x[3]);
    to[3 * kStride] = (x[0] - x[2]) - quarter;
  } else {
#pragma unroll
    for (int k = 0; k < kRadix; ++k) {
      Complex sum = x[0];
#pragma unroll
      for (int j = 1; j < kRadix; ++j) sum = sum + x[j] * root_of_unity<kRadix>(j * k % kRadix);
      to[k * kStride] = sum;
    }
  }
}

// `from` holds transforms of kDone points. Returns the buffer that the whole ones end in.
template <int kDone>
__device__ __forceinline__ const Complex* finish_transforms(Complex* from, Complex* to) {
  if constexpr (kDone == kLength) {
    return from;
  } else {
    constexpr int kRadix = next_radix(kLength / kDone);
    constexpr int kButterflies = kLength / kRadix;
    for (unsigned i = threadIdx.x; i < kRows * kButterflies; i += kThreads) {
      const unsigned row = i / kButterflies * kLength;
      const unsigned place = i % kButterflies;
      const unsigned frequency = place % kDone;
      const Complex root = root_of_unity<kDone * kRadix>(frequency);
      Complex x[kRadix] = {from[row + place]};
      Complex twiddle = root;
#pragma unroll
      for (int j = 1; j < kRadix; ++j, twiddle = twiddle * root) {
        x[j] = from[row + place + j * kButterflies];
        if constexpr (kDone > 1) x[j] = x[j] * twiddle;
      }
      butterfly<kRadix, kDone>(x, to + row + (place - frequency) * kRadix + frequency);
    }
    __syncthreads();
    return finish_transforms<kDone * kRadix>(to, from);
  }
}

__device__ __forceinline__ Complex sample_at(const float* signal, int place) {
  const auto part = [&](int index) { return index < kSamples * kParts ? signal[index] : 0.0F; };
  if constexpr (kIsHalved) return {part(2 * place), part(2 * place + 1)};
  const bool is_mirrored = kIsInverse && kIsOnesided && 2 * place > kPoints;
  const int first = (is_mirrored ? kPoints - place : place) * kParts;
  const Complex sample = {part(first), kParts == 2 ? part(first + 1) : 0};
  return is_mirrored ? sample.conjugate() : sample;
}

__device__ __forceinline__ Complex result_at(const Complex* spectrum, unsigned place) {
  if constexpr (!kIsHalved) return spectrum[place] * (kIsInverse ? 1.0F / kPoints : 1.0F);
  const Complex own = spectrum[place % kLength] * 0.5F;
  const Complex mirror = spectrum[(kPoints - place) % kLength].conjugate() * 0.5F;
  return (own + mirror) + (own - mirror).turned() * root_of_unity<kPoints>(place);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    fourier(const float* signals, float* results, int64_t count) {
  extern __shared__ __align__(8) char memory[];
  auto* const buffer = reinterpret_cast<Complex*>(memory);
  const int64_t first = int64_t{blockIdx.x} * kRows;
  const int rows = min(count - first, int64_t{kRows});
  signals += first * kSamples * kParts;
  results += first * kResults * kResultParts;
  take_turn();
#pragma unroll 4
  for (int i = threadIdx.x; i < kRows * kLength; i += kThreads) {
    buffer[i] = sample_at(signals + min(i / kLength, rows - 1) * kSamples * kParts, i % kLength);
  }
  __syncthreads();

  const Complex* const spectra = finish_transforms<1>(buffer, buffer + kRows * kLength);
  for (unsigned i = threadIdx.x; i < rows * kResults; i += kThreads) {
    const Complex result = result_at(spectra + i / kResults * kLength, i % kResults);
    if constexpr (kResultParts == 1) {
      results[i] = result.real;
    } else {
      reinterpret_cast<Complex*>(results)[i] = result;
    }
  }
}

}  // namespace fuseline::cuda
