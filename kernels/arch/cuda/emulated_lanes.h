// Where AMD's 16 x 16 x 16 WMMA instructions keep their matrices in a 32-lane wave, as its
// instruction set manuals give it. D[i][j] = C[i][j] + sum over k of A[i][k] B[k][j].
//
// A[i][k] and B[k][i] lie in the same place, so `i` is a row of A or a column of B. Elements that
// share a 32-bit register are consecutive in k. Lane l holds column l % 16 of C and D.
#pragma once

namespace tessera::gpu::amd {

// RDNA 3: lanes 16 to 31 must repeat the operands of lanes 0 to 15.
template <int kElementBytes>
struct Gfx11Lanes {
  static constexpr int kPerRegister = 4 / kElementBytes;
  static constexpr bool kRepeated = true;

  static constexpr int operand_lane(int i, int /*k*/) { return i; }
  static constexpr int operand_register(int k) { return k / kPerRegister; }
  static constexpr int result_row(int lane, int reg) { return 2 * reg + lane / 16; }
};

// RDNA 4: k alternates between the two halves of the wave, two registers at a time.
template <int kElementBytes>
struct Gfx12Lanes {
  static constexpr int kPerRegister = 4 / kElementBytes;
  static constexpr bool kRepeated = false;

  static constexpr int operand_lane(int i, int k) { return k / kPerRegister / 2 % 2 * 16 + i; }
  static constexpr int operand_register(int k) {
    return k / kPerRegister / 4 * 2 + k / kPerRegister % 2;
  }
  static constexpr int result_row(int lane, int reg) { return lane / 16 * 8 + reg; }
};

}  // namespace tessera::gpu::amd
