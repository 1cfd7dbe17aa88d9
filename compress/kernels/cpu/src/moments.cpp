#include "moments.h"

#include <algorithm>
#include <memory>
#include <vector>

#include "isa.h"
#include "threads.h"

namespace compress {

void add_moments(float* sums, const float* a, const float* b, int64_t tokens, int64_t m, int64_t n,
                 int threads) {
  const Isa& isa = current_isa();
  const bool symmetric = a == b && m == n;
  const int64_t segments = divide_up(tokens, kMaxSegment), panels = divide_up(n, kPanelRows);
  const auto round = [&](const float* x, int64_t width, int64_t panel, int64_t segment,
                         ChannelTile& tile) {
    const int64_t token = segment * kMaxSegment, channel = panel * kPanelRows;
    isa.round_channels(x + token * width + channel, width, smaller(kMaxSegment, tokens - token),
                       smaller(kPanelRows, width - channel), tile);
  };

  // b's channels take the place of a weight's rows, and a's that of tokens.
  const std::unique_ptr<ChannelTile[]> tiles(new ChannelTile[panels * segments]);
  const std::unique_ptr<int8_t[]> bytes(new int8_t[segments * m * kMaxSegment]);
  std::vector<RoundedSegment> steps(2 * segments * m);  // The second plane is empty.
  parallel_for(segments, threads, [&](int64_t segment) {
    for (int64_t panel = 0; panel < panels; ++panel)
      round(b, n, panel, segment, tiles[panel * segments + segment]);
    for (int64_t first = 0; first < m; first += kPanelRows) {
      ChannelTile own;
      if (!symmetric) round(a, m, first / kPanelRows, segment, own);
      const ChannelTile& tile = symmetric ? tiles[first / kPanelRows * segments + segment] : own;
      for (int lane = 0; lane < smaller(kPanelRows, m - first); ++lane) {
        const int64_t at = segment * m + first + lane;
        steps[at] = {tile.steps[lane], tile.sums[lane]};
        for (int quad = 0; quad < kMaxSegment / 4; ++quad)
          store(&bytes[at * kMaxSegment + 4 * quad], tile.quads[quad][lane] ^ 0x80808080u);
      }
    }
  });

  const RoundedInputs inputs{steps.data(), bytes.get(), nullptr, m, segments * m};
  parallel_for(divide_up(m, kBlockTokens) * panels, threads, [&](int64_t task) {
    const int64_t first = task / panels * kBlockTokens, column = task % panels * kPanelRows;
    const int count =
        smaller(kBlockTokens, (symmetric ? smaller(m, column + kPanelRows) : m) - first);
    if (count <= 0) return;
    alignas(64) float block[kBlockTokens * kPanelRows];
    std::fill_n(block, count * kPanelRows, 0.0f);
    isa.multiply_channels(&tiles[task % panels * segments], segments, inputs, first, count, block);
    const int width = smaller(kPanelRows, n - column);
    for (int row = 0; row < count; ++row)
      for (int lane = 0; lane < width; ++lane)
        sums[(first + row) * n + column + lane] += block[row * kPanelRows + lane];
  });
}

}  // namespace compress
