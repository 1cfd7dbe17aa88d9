// The part of a block in which tokens see earlier ones.
#pragma once

#include "layers.h"
#include "step.h"

namespace compress {

// Where a table's angles are among a token's rotations. With no pairs, nothing is rotated.
struct Rope {
  int64_t offset = 0;
  int pairs = 0;

  void apply(const Step&, int64_t token, float* x) const;
};

class Mixer {
 public:
  explicit Mixer(Projection out, Rope rope = {}) : out(std::move(out)), rope(rope) {
    require(rope.offset >= 0 && rope.pairs >= 0, "the rotations have the wrong shape");
  }
  virtual ~Mixer() = default;

  // Throws unless the states of this layer can take the segment.
  virtual void check(const Segment&, int64_t layer) const = 0;
  // Reads x[tokens, out.rows], and fills mixed[tokens, out.columns], or at least the outputs' rows.
  virtual void mix(const Step&, int64_t layer, const float* x, float* mixed,
                   bool only_outputs) const = 0;
  // Whether later steps need it to have read every token.
  virtual bool remembers() const { return true; }

  const Projection out;
  const Rope rope;
};

}  // namespace compress
