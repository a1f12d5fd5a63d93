// The parity coder that holds pages back, against ISA-L adding each page at once.
#include "format/cpu.hpp"
#include "format/parity.hpp"
#include "unit/common.hpp"

#include <algorithm>
#include <numeric>
#include <random>
#include <thread>

namespace dscheckpoint::testing {
namespace {

struct CodedShard {
  CodedShard(const format::ParityShape& shape, bool holds_back)
      : rows(shape.parity_bytes(), '\0'), held(holds_back ? 3 * shape.row_bytes : 0, '?'),
        coder(shape, span_of(rows), span_of(held)) {}

  std::string rows;
  std::string held;
  format::ParityCoder coder;
};

TEST_CASE("pages that are held back give the same parity, in any order", "[repair][concurrent]") {
  if (!format::galois::available() ||
      format::fastest_instruction_set() != format::InstructionSet::avx512) {
    WARN("skipped: pages are held back only with ISA-L and AVX-512");
    return;
  }
  // The columns end with one, two, three or no pages held. The last shape has all 252 rows.
  const auto [columns, pages] =
      GENERATE(table<std::size_t, std::size_t>({{19, 19 * 5 + 7}, {19, 19 * 7 + 7}, {2, 2 * 252}}));
  const format::ParityShape shape{4, columns * page, pages * page};
  std::string shard = random_bytes(shape.shard_bytes, 1);
  ShardInfo info{.size_bytes = shape.shard_bytes};
  info.parity = {shape.rows, shape.row_bytes};
  const auto table_of = [&](CodedShard& coded) {
    std::string entries(shape.table_bytes(), '?');
    coded.coder.encode_table(info, span_of(entries));
    return entries;
  };
  CodedShard expected(shape, false);
  expected.coder.add(0, span_of(shard));

  constexpr std::size_t piece_bytes = 3 * page;
  std::vector<std::size_t> order((shard.size() + piece_bytes - 1) / piece_bytes);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), std::mt19937(1));
  CodedShard found(shape, true);
  const auto add_every_second = [&](std::size_t first) {
    for (std::size_t i = first; i < order.size(); i += 2) {
      const std::span rest = span_of(shard).subspan(order[i] * piece_bytes);
      found.coder.add(order[i] * piece_bytes, rest.first(std::min(rest.size(), piece_bytes)));
    }
  };
  std::thread other(add_every_second, 1);
  add_every_second(0);
  other.join();
  CHECK(same(table_of(found), table_of(expected)));
  CHECK(same(found.rows, expected.rows));

  CodedShard damaged(shape, true);
  damaged.coder.add(page, span_of(shard).subspan(page));
  std::string recovered(page, '?');
  damaged.coder.recover(
      std::array{std::uint64_t{0}},
      std::array{format::ParityCoder::SoundPage{2, expected.coder.row(2).first(page)}},
      span_of(recovered));
  CHECK(same(recovered, shard.substr(0, page)));
}

} // namespace
} // namespace dscheckpoint::testing
