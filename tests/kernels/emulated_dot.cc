// The kernels for CPUs with a bf16 dot product, with that one instruction emulated, so that their
// packing and indexing are tested on every machine.

#include "kernels/cpu/isa/portable.h"
#include "kernels/cpu/make_kernels.h"

namespace lockstep {
namespace {

struct EmulatedDot : Portable {
  // As Intel's manual defines VDPBF16PS: the upper halves first.
  static Vec DotBFloat16(Bits a, Bits b, Vec sum) {
    sum += std::bit_cast<Vec>(a & 0xffff0000) * std::bit_cast<Vec>(b & 0xffff0000);
    return sum + std::bit_cast<Vec>(a << 16) * std::bit_cast<Vec>(b << 16);
  }
};

}  // namespace

extern constexpr CpuKernels kEmulatedDotKernels = MakeKernels<EmulatedDot>("emulated_dot");

}  // namespace lockstep
