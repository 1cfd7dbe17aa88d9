// Coding a matrix of fields in independent chunks of rows. entropy/codec.py has the container.
// The decoder trusts nothing: whatever the bytes, it stays in bounds and ends.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace compress {

using ByteSpan = std::span<const uint8_t>;

// A field of up to 8 bits is one symbol. A wider one is a symbol in each of its bytes' planes.
struct Fields {
  int64_t rows, columns;
  int bits;
  bool rotated;  // Left by one bit, which puts a float's exponent in the top byte without its sign.

  void check() const;
  int planes() const { return (bits + 7) / 8; }
  int64_t row_bytes() const { return (columns * bits + 7) / 8; }
  // Between `count` rows and their planes, which lie `count * columns` apart.
  void split(const uint8_t* data, int64_t count, uint8_t* symbols) const;
  void join(const uint8_t* const* planes, int64_t count, uint8_t* data) const;
};

// A symbol's context is its row's level plus its column's, held to the contexts that there are.
struct Contexts {
  int count;
  std::vector<int8_t> row_levels, column_levels;  // Empty, for one context.

  void check(const Fields&) const;
  void fill(int64_t first_row, int64_t rows, int64_t columns, uint8_t* out) const;
  // Adds to counts[count, 256].
  void tally(const uint8_t* symbols, int64_t rows, int64_t columns, int64_t* counts) const;
};

class PlaneCoder {
 public:
  // frequencies[contexts, 256] sum to 4,096 in each context. With none, the plane is stored raw.
  PlaneCoder(const Fields&, Contexts, std::vector<uint16_t> frequencies);
  std::vector<uint8_t> encode(const uint8_t* symbols, int64_t first_row, int64_t rows) const;
  // Gives the symbols, in the stream or in `room`, or null if the stream is not whole.
  const uint8_t* decode(ByteSpan stream, int64_t first_row, int64_t rows, uint8_t* room) const;

  const Fields fields;

 private:
  const Contexts contexts_;
  const std::vector<uint16_t> frequencies_;
  std::vector<uint16_t> starts_;
  std::vector<uint32_t> slots_;
};

// The sum of the 64-bit words, the k-th from the end times 2k + 1. Any change to one word shows.
uint64_t checksum(ByteSpan);

// Each chunk has a size for each plane's stream, and a checksum. Throws if any is damaged.
void decode_fields(const std::vector<const PlaneCoder*>&, int64_t chunk_rows, ByteSpan streams,
                   std::span<const uint32_t> sizes, std::span<const uint64_t> checksums,
                   std::span<uint8_t> out, int threads);

}  // namespace compress
