// Runs every kernel on every instruction set that this CPU has, and prints a digest of each output.
// It needs no Python, so it also runs under an emulator. Each buffer has its exact size, so that
// AddressSanitizer sees a read past its end.
#include <cmath>
#include <cstdio>
#include <deque>
#include <functional>
#include <string>

#include "decoder/attention_mixers.h"
#include "decoder/decoder.h"
#include "decoder/loops.h"
#include "decoder/recurrent.h"
#include "encoder/cross_decoder.h"
#include "encoder/encoder.h"
#include "integer.h"
#include "isa.h"
#include "nodes.h"
#include "rebuilt.h"
#include "sparse.h"
#include "tiles.h"

using namespace compress;
using std::to_string;
using Values = std::vector<float>;
using Memory = std::vector<uint8_t>;

namespace {

constexpr int kThreads = 3;

struct Draws {
  uint64_t state = 1;
  uint32_t next() { return (state = state * 6364136223846793005u + 1442695040888963407u) >> 32; }
  Values values(int64_t count, float size = 1) {
    Values drawn(count);
    for (float& value : drawn) value = size * (next() % 2001 / 1000.0f - 1);
    return drawn;
  }
  // Each byte is its place's `fixed` bits, plus a draw of the `free` ones.
  Memory bytes(int64_t count, Memory free = {0xFF}, Memory fixed = {0}) {
    Memory drawn(count);
    for (int64_t at = 0; at < count; ++at)
      drawn[at] = (next() & free[at % free.size()]) | fixed[at % fixed.size()];
    return drawn;
  }
  Memory halves(int64_t count) { return bytes(2 * count, {0xFF, 0x83}, {0, 0x20}); }
  Memory singles(int64_t count) {
    return bytes(4 * count, {0xFF, 0xFF, 0xFF, 0x80}, {0, 0, 0, 0x3C});
  }
} draws;

// The output's norm, and its products with a few fixed vectors.
void report(const std::string& name, const std::function<Values()>& compute) {
  for (const Isa* const* isa = supported_isas(); *isa; ++isa) {
    use_isa((*isa)->name);
    double digest[5] = {};
    Draws signs;
    for (double value : compute()) {
      digest[0] += value * value;
      for (int i = 1; i < 5; ++i) digest[i] += signs.next() & 256 ? value : -value;
    }
    printf("%s %s %g %g %g %g %g\n", (*isa)->name, name.c_str(), std::sqrt(digest[0]), digest[1],
           digest[2], digest[3], digest[4]);
  }
}

void report_products(const std::string& name, const Linear& weight) {
  const std::string shape = name + ":" + to_string(weight.rows) + "x" + to_string(weight.columns);
  for (int tokens : {1, 7, 100}) {
    Values x = draws.values(tokens * weight.columns);
    x[0] = 90;  // Its segment takes a second byte.
    report(shape + ":" + to_string(tokens), [&] {
      Values y(tokens * weight.rows);
      weight.multiply(x.data(), tokens, y.data(), weight.rows, kThreads);
      return y;
    });
  }
  report(shape + ":row", [&] {
    Values row(weight.columns);
    weight.decode_row(weight.rows - 1, row.data());
    return row;
  });
}

struct Integers : IntegerLinear {
  Integers(int64_t rows, int64_t columns, Code code = {4}, bool symmetric = true,
           ScaleType type = ScaleType::float16, int group = 32)
      : IntegerLinear(rows, columns, code, group, symmetric, 12, type), memory(bytes()) {
    const int64_t count = rows * groups();
    Memory codes = draws.bytes(rows * row_bytes());
    Memory zeros = draws.bytes(count, {uint8_t((1 << code.bits) - 1)});
    Memory scales = stored_scale_bytes() == 1 ? draws.bytes(count, {7}, {0x70})
                                              : draws.halves(count * stored_scale_bytes() / 2);
    const StoredIntegers stored{codes.data(), scales.data(), symmetric ? nullptr : zeros.data()};
    pack(stored, memory.data(), kThreads);
    unpack(stored, kThreads);
  }
  Memory memory;
};

void report_integers(int64_t rows, int64_t columns) {
  for (const Code& code : kCodes) {
    const auto run = [&](bool symmetric, ScaleType type, int group) {
      const std::string name = "code" + to_string(&code - kCodes) + (symmetric ? "s" : "z");
      report_products(name + to_string(int(type)),
                      Integers(rows, columns, code, symmetric, type, group));
    };
    if (code.group) {
      if (columns % kBlockColumns == 0) run(true, ScaleType::float16, kBlockColumns);
    } else if (code.levels == Levels::fp4) {
      run(true, ScaleType::e4m3, 16);
      run(true, ScaleType::e8m0, 32);
    } else if (code.levels == Levels::by_row) {
      run(true, ScaleType::none, columns);
    } else if (code.levels == Levels::even) {
      for (bool symmetric : {true, false})
        run(symmetric, ScaleType::float16, code.bits % 2 ? 48 : 128);
      if (code.bits == 4) run(false, ScaleType::uint8, 16);
    } else {
      run(true, ScaleType::float16, code.has_table() ? 32 : 128);
    }
  }
}

void report_tiles(int64_t rows, int64_t columns) {
  const int64_t size = rows * columns, groups = rows * divide_up(columns, 32);
  const auto run = [&](Leaf leaf, int64_t group, Memory codes, Memory scales) {
    Memory padded(codes.size() + TileLinear::kSlack);
    std::copy(codes.begin(), codes.end(), padded.begin());
    report_products("leaf" + to_string(int(leaf)),
                    TileLinear(leaf, rows, columns, group, 1, padded, scales));
  };
  const auto coded = [&](Leaf leaf, int64_t group, int64_t row_bytes, Memory scales) {
    run(leaf, group, draws.bytes(rows * row_bytes, {0xFE, 0xF7}), scales);  // No code is FP8's NaN.
  };
  run(Leaf::float32, columns, draws.singles(size), {});
  run(Leaf::float16, columns, draws.halves(size), {});
  run(Leaf::bfloat16, columns, draws.bytes(2 * size, {0xFF, 0x80}, {0, 0x3C}), {});
  coded(Leaf::float8, 32, columns, draws.singles(groups));
  coded(Leaf::normal_float, 32, divide_up(columns, 2), draws.halves(groups));
  for (int bits = 2; bits <= 4; ++bits)
    coded(Leaf(int(Leaf::table2) + bits - 2), columns, divide_up(columns * bits, 8),
          draws.halves(rows << bits));
  for (int bits = 2; bits <= 8; ++bits)
    coded(Leaf(int(Leaf::integer2) + bits - 2), 32, divide_up(columns * bits, 8),
          draws.halves(2 * groups));
  Memory exponents(16 * rows);
  for (size_t at = 0; at < exponents.size(); ++at) exponents[at] = at % 16 ? 112 + at % 16 : 0;
  coded(Leaf::windowed, columns, divide_up(columns, 16) * 24, exponents);
}

// Two of each four columns, or every third, with FP16 values.
void report_masked(int64_t rows, int64_t columns) {
  const int64_t row_bytes = divide_up(columns, 8);
  for (const int run : {4, 3}) {
    Memory bitmaps(rows * row_bytes);
    const int64_t kept = columns / run * (run - 2);
    for (int64_t row = 0; row < rows; ++row)
      for (int64_t at = 0; at < kept; ++at) {
        const int64_t column = at / (run - 2) * run + (at % (run - 2) + row) % run;
        bitmaps[row * row_bytes + column / 8] |= 1 << column % 8;
      }
    Memory codes = draws.halves(rows * kept);
    codes.resize(codes.size() + TileLinear::kSlack);
    const TileLinear values(Leaf::float16, rows, kept, kept, 1, codes, {});
    report_products("masked" + to_string(run), MaskedLinear(values, columns, bitmaps));
  }
}

// One query and a tile of them, over a page of each width of code.
void report_packed_attention(int width) {
  constexpr int kRows = 70, kTokens = 20;
  const int32_t starts[] = {0, 3, kRows};
  for (int bits = 1; bits <= 4; ++bits) {
    const Memory codes = draws.bytes(kRows * width * bits / 8, {0xFF, 0xFF});
    const Memory scales = draws.halves(kRows), means = draws.halves(2 * width);
    Values levels(32);
    Memory bytes(32);
    for (int at = 0; at < 32; ++at) bytes[at] = int(levels[at] = at % (1 << bits) - 1);
    Rows values{CacheType::table, codes.data(), width * bits / 8, bits, levels.data()};
    values.scales = (const uint16_t*)scales.data(), values.byte_levels = bytes.data();
    Page page{values, values, starts, 0};
    page.keys.channel_offsets = (const uint16_t*)means.data();
    const Page* pages[] = {&page};
    const History history{pages, 1, kRows};
    const Values given = draws.values(kTokens * 6 * width);
    report("packed" + to_string(width) + ":" + to_string(bits), [&] {
      Memory exact(2 * 2 * kTokens * width * 2);
      Values qkv = given, out(kTokens * 2 * width);
      const LayerCache cache{exact.data(), CacheType::float16, kTokens, 2, width, history};
      const LayerState caches[] = {{&cache}};
      const Segment segments[] = {{0, kTokens, kRows, kTokens - 2, kTokens, caches}};
      const Attention attention{2, 2, width, 60, 0.05f, 0};
      attention.store({segments, kThreads}, 0, qkv.data());
      attention.attend({segments, kThreads}, 0, {qkv.data(), 6 * width}, out.data(), false);
      return out;
    });
  }
}

void report_nodes(int64_t rows, int64_t columns) {
  const Integers base(rows, columns), left(rows, 5), right(5, columns);
  for (int type = 0; type < 4; ++type)
    for (int group : {16, 32}) {
      const Rounding rounding{
          Rounding::Type(type), 4, group, 32, 64, type == Rounding::nvfp4 ? 0.1f : 0};
      report_products("rounded" + to_string(type) + "by" + to_string(group),
                      RoundedLinear(base, rounding));
    }
  std::vector<int32_t> order(columns), indices(rows * 3);
  for (int64_t at = 0; at < columns; ++at) order[at] = columns - 1 - at;
  for (int32_t& index : indices) index = draws.next() % columns;
  const Transform transform(draws.values(columns), order, 128);
  report_products("rotated", TransformedLinear(base, transform));
  const std::vector<uint16_t> ones(indices.size(), 0x3C00);
  const SparseLinear<int32_t> sparse(rows, columns, 3, indices.data(), ones.data());
  const ProductLinear product(left, right);
  report_products("sum", SumLinear(product, sparse));

  const Values a = draws.values(150 * rows), b = draws.values(150 * columns);
  report("moments:" + to_string(rows), [&] {
    Values sums(rows * columns);
    add_moments(sums.data(), a.data(), b.data(), 150, rows, columns, kThreads);
    return sums;
  });
}

void report_levels(int bits, int width) {
  const Values x = draws.values(width);
  LevelGrid grid{bits, 0.3f * (1 << bits), {}, {}};
  for (int code = 0; code < 1 << bits; ++code) {
    grid.upper_edges[code] = code + 1 - (1 << (bits - 1));
    grid.levels[code] = grid.upper_edges[code] - 0.5f;
  }
  report("levels:" + to_string(bits), [&] {
    Memory codes(width / 8 * bits);
    Values out(3);
    current_isa().decoder->round_to_levels(grid, x.data(), width, codes.data(), out.data());
    out.insert(out.end(), codes.begin(), codes.end());
    return out;
  });
}

// A padded batch of two: a prompt, then one more token.
void report_decoder(int head_width, CacheType cache_type) {
  constexpr int kWidth = 48, kInner = 80, kWords = 50, kPrompt = 70, kCapacity = kPrompt + 1;
  std::deque<Integers> weights;
  const auto projection = [&](std::vector<int> rows, int columns) {
    std::vector<const Linear*> parts;
    for (int count : rows) parts.push_back(&weights.emplace_back(count, columns));
    return Projection(parts, {});
  };
  const auto norm = [](int width) { return Norm{draws.values(width), 1e-5f}; };
  // Braces fix the order of the draws. With parentheses, it differs between x86 and ARM.
  const auto shared = [](auto part) { return std::make_shared<decltype(part)>(std::move(part)); };
  const auto attention = [&](int norm_width, int pairs, int64_t window, float softcap) {
    return shared(
        SelfAttention{projection({8 * head_width, 2 * head_width, 2 * head_width}, kWidth),
                      projection({kWidth}, 4 * head_width),
                      {0, pairs},
                      {4, 2, head_width, window, 0.3f, softcap, draws.values(4)},
                      {norm(head_width), norm(norm_width), {}, true}});
  };
  const auto mlp = [&](std::variant<Activation, Clamp> activation) {
    return DenseMlp{projection({kInner, kInner}, kWidth), projection({kWidth}, kInner), activation};
  };
  std::vector<DenseMlp> experts;
  for (int expert = 0; expert < 8; ++expert) experts.push_back(mlp(Clamp{1.7f, 0.5f}));
  // The biases decide which experts are chosen, so that rounding can't.
  const Router router{projection({8}, kWidth), true, 6, true, 2, {0, 2, 4, 6, 8, 10, 12, 14}, 4, 3};
  const auto mixture =
      shared(Experts{router, experts, mlp(Activation::silu), projection({1}, kWidth)});
  const int channels = 4 * head_width, values = 2 * head_width;
  const Convolution convolution{draws.values(4 * channels), {}, 4};
  const Recurrence recurrence{1, head_width, head_width, {-0.1f, -1}, {0, 1}};
  const auto delta_net =
      shared(GatedDeltaNet{projection({channels + values + 4}, kWidth), convolution, recurrence,
                           norm(head_width), projection({kWidth}, values), true});
  const auto mamba = shared(Mamba2{projection({channels + values + 2}, kWidth), convolution,
                                   recurrence, {1, 2}, norm(values), projection({kWidth}, values),
                                   0, 9});
  const std::vector<Block> blocks{
      {attention(head_width, head_width / 2, 1000, 0), mixture, norm(kWidth), {}, norm(kWidth), {},
       1},
      {attention(2 * head_width, 0, 20, 5), shared(mlp(Activation::gelu_tanh)), norm(kWidth), {},
       norm(kWidth), {}, 0.5f},
      {delta_net, nullptr, norm(kWidth), {}, {}, {}, 0.5f},
      {mamba, nullptr, norm(kWidth), {}, {}, {}, 0.5f}};
  const Integers embedding(kWords, kWidth);
  const Decoder decoder(embedding, 20, blocks, norm(kWidth), Projection({&embedding}, {}));
  const Values rotations = draws.values(2 * kPrompt * head_width);
  std::vector<int64_t> ids(2 * kPrompt);
  for (int64_t& id : ids) id = draws.next() % kWords;

  report("decoder" + to_string(head_width) + ":" + to_string(int(cache_type)), [&] {
    const int bytes = 2 * 2 * kCapacity * head_width * (cache_type == CacheType::float32 ? 4 : 2);
    const int64_t size = convolution.state_size() + recurrence.state_size();
    std::vector<Memory> memories(4, Memory(bytes));
    std::vector<Values> states(4, Values(size));
    std::deque<LayerCache> keys;
    std::deque<RecurrentCache> recurrent;
    std::vector<LayerState> caches;
    for (int first : {0, 2}) {
      for (int i : {first, first + 1})
        caches.push_back({&keys.emplace_back(
            LayerCache{memories[i].data(), cache_type, kCapacity, 2, head_width})});
      for (float* state : {states[first].data(), states[first + 1].data()})
        caches.push_back({nullptr, &recurrent.emplace_back(RecurrentCache{size, state, {state}})});
    }
    Values logits(5 * kWords), hidden(2 * kPrompt * kWidth);
    const auto step = [&](std::vector<Segment> segments, float* out) {
      const Step step{{segments, kThreads}, {rotations.data(), head_width}};
      decoder.check(step);
      decoder.embed(ids.data(), step.tokens(), hidden.data(), kThreads);
      decoder.step(step, hidden.data(), out);
    };
    with_team(kThreads, [&] {
      step({{0, kPrompt, 0, kPrompt - 2, 2, &caches[0]}, {kPrompt, 9, 0, 9, 0, &caches[4]}},
           logits.data());
    });
    step({{0, 1, kPrompt, 0, 1, &caches[0]}, {1, 30, 9, 28, 2, &caches[4]}},
         logits.data() + 2 * kWords);
    return logits;
  });
}

void report_trials(int rows, int columns) {
  const Values targets = draws.values(columns * rows), weights(columns, 1.0f);
  const Values feedback = draws.values(columns * columns, 0.01f), offsets(2 * rows, 1.0f);
  Values steps(2 * rows, 0.25f);
  std::fill_n(steps.begin(), rows, 4.0f);
  report("trials:" + to_string(rows), [&] {
    std::vector<int64_t> best(rows);
    Values errors(columns * rows);
    current_isa().try_candidates({targets.data(), feedback.data(), weights.data(), steps.data(),
                                  offsets.data(), nullptr, 0, 7, best.data(), errors.data(), rows,
                                  columns, 2},
                                 0, rows);
    return errors;
  });
}

// A ragged batch whose tokens are pruned, and then one token of a decoder.
void report_encoder(int head_width) {
  constexpr int kWidth = 40, kInner = 70, kLength = 21;
  const int inner = 2 * head_width;
  std::deque<Integers> weights;
  const auto sublayer = [&](int rows, int columns, bool is_rms) {
    return Sublayer{Projection{{&weights.emplace_back(rows, kWidth)}, draws.values(rows)},
                    Projection{{&weights.emplace_back(kWidth, columns)}, {}},
                    {draws.values(kWidth), draws.values(is_rms ? 0 : kWidth), 1e-5f},
                    {},
                    is_rms};
  };
  const std::vector<EncoderBlock> blocks{
      {sublayer(3 * inner, inner, false), sublayer(kInner, kInner, false), 2, 0.3f,
       Nonlinearity::gelu},
      {sublayer(3 * inner, inner, true), sublayer(2 * kInner, kInner, true), 2, 0.2f,
       Nonlinearity::silu}};
  const Values hidden = draws.values(2 * kLength * kWidth);
  const Values bias = draws.values(2 * kLength * kLength);
  std::vector<Role> roles(2 * kLength, Role::token);
  std::fill(roles.end() - 9, roles.end(), Role::padding);
  report("encoder" + to_string(head_width), [&] {
    const float kept[] = {1, 0};
    Values out(hidden.size());
    Encoder(blocks).run({hidden.data(), roles.data(), bias.data(), 2, kLength, kept}, out.data(),
                        kThreads);
    return out;
  });
  if (head_width % 16) return;

  const CrossDecoder decoder{blocks, {sublayer(inner, inner, false), sublayer(inner, inner, true)}};
  const auto rows = draws.singles(2 * kLength * inner);
  report("cross" + to_string(head_width), [&] {
    auto keys = rows, values = rows;
    const std::vector<StackCache> caches(2, {keys.data(), values.data(), CacheType::float32, kLength});
    const int64_t lengths[] = {kLength, 4};
    Values state(hidden.begin(), hidden.begin() + 2 * kWidth);
    decoder.step({2, caches, caches, lengths, bias.data()}, state.data(), kThreads);
    return state;
  });
}

}  // namespace

int main() {
  for (auto [rows, columns] : {std::pair{3, 17}, {70, 172}, {64, 576}, {5, 512}}) {
    report_integers(rows, columns);
    report_tiles(rows, columns);
    report_nodes(rows, columns);
    report_masked(rows, columns);
  }
  for (int width : {48, 64}) report_packed_attention(width);
  for (int head_width : {10, 16, 80})
    for (CacheType type : {CacheType::float32, CacheType::bfloat16, CacheType::float16})
      report_decoder(head_width, type);
  for (int bits : {1, 2, 3, 4}) report_levels(bits, 144 * bits);
  report_trials(70, 9);
  for (int head_width : {10, 16}) report_encoder(head_width);
}
