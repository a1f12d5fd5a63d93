#include "format/codec/tiered.hpp"

#include "base/numbers.hpp"
#include "format/codec/block_bytes.hpp"
#include "format/codec/fold.hpp"
#include "format/codec/planes.hpp"
#include "format/codec/tier.hpp"
#include "format/endian.hpp"

#include <algorithm>
#include <array>
#include <bitset>
#include <memory>

namespace dscheckpoint::format {
namespace {

enum class PlaneForm : std::uint8_t { raw, constant, even, odd, tiers, frame };

constexpr std::size_t slab_elements = 32'768; // its planes stay in the cache between the steps
constexpr std::size_t most_tiers = 8;
constexpr std::size_t tier_header_bytes = tier_symbols + sizeof(std::uint16_t);

// A buffer for each plane, two for the values that tiers pass on, and one for a coded plane.
constexpr std::size_t first_rest_buffer = 4;
constexpr std::size_t coded_buffer = 6;
constexpr std::size_t buffer_stride = slab_elements + 5 * 64;

std::size_t groups_of(std::size_t count) { return divide_up(count, group_values); }

// An odd step, so that it does not keep to one column of a matrix.
std::size_t sampling_step(std::size_t count, std::size_t samples) { return count / samples | 1U; }

struct Ranking {
  std::array<std::byte, tier_symbols * most_tiers> symbols{};
  std::size_t tier_count = 0;
};

// The commonest values of a sample, for as many tiers as pay for themselves.
Ranking rank_values(std::span<const std::byte> plane) {
  const std::size_t step = sampling_step(plane.size(), 768);
  std::array<std::uint16_t, 256> counts{};
  for (std::size_t at = 0; at < plane.size(); at += step)
    ++counts[std::to_integer<unsigned>(plane[at])];
  std::array<std::uint32_t, 256> ranked{}; // a count, and in its low byte the value
  std::size_t seen = 0;
  for (std::uint32_t value = 0; value < 256; ++value) {
    ranked[seen] = std::uint32_t{counts[value]} << 8U | value;
    seen += counts[value] > 0 ? 1 : 0;
  }
  std::sort(ranked.begin(), ranked.begin() + seen, std::greater());
  for (std::uint32_t value = 0; seen % tier_symbols != 0 && seen < 256; ++value) {
    if (counts[value] == 0) ranked[seen++] = value; // a tier's symbols must differ
  }
  Ranking ranking;
  std::size_t left = divide_up(plane.size(), step);
  for (std::size_t first = 0; first < std::min(seen, ranking.symbols.size());
       first += tier_symbols) {
    std::size_t covered = 0;
    for (std::size_t i = first; i < first + tier_symbols; ++i) {
      ranking.symbols[i] = static_cast<std::byte>(ranked[i] & 0xFFU);
      covered += ranked[i] >> 8U;
    }
    // A tier costs two bits for each value that reaches it, and saves eight for each that it names.
    if (covered * step <= groups_of(left * step) * group_code_bytes + tier_header_bytes) break;
    left -= covered;
    ++ranking.tier_count;
  }
  return ranking;
}

} // namespace

TieredCodec::TieredCodec(InstructionSet set)
    : set_(set), memory_((coded_buffer + 2) * buffer_stride) {}

std::byte* TieredCodec::buffer(std::size_t index) {
  void* first = memory_.data();
  std::size_t room = memory_.size();
  return static_cast<std::byte*>(std::align(64, 1, first, room)) + index * buffer_stride;
}

std::optional<std::size_t> TieredCodec::put_tiers(std::span<std::byte> plane, std::byte* out) {
  const Ranking ranking = rank_values(plane);
  std::size_t size = 1;
  std::span values = plane;
  for (std::size_t tier = 0; tier < ranking.tier_count; ++tier) {
    const std::size_t groups = groups_of(values.size());
    std::byte* header = out + size;
    size += tier_header_bytes + groups * group_code_bytes;
    if (size >= plane.size()) return std::nullopt;
    const std::byte* symbols = &ranking.symbols[tier * tier_symbols];
    std::fill(values.data() + values.size(), values.data() + groups * group_values, *symbols);
    std::byte* rest = buffer(first_rest_buffer + tier % 2);
    values = {rest,
              tier_packer(set_)(values.data(), groups, symbols, header + tier_header_bytes, rest)};
    copy_bytes({symbols, tier_symbols}, header);
    store(header + tier_symbols, static_cast<std::uint16_t>(values.size()));
  }
  if (size + values.size() >= plane.size()) return std::nullopt;
  *out = static_cast<std::byte>(ranking.tier_count);
  copy_bytes(values, out + size);
  return size + values.size();
}

std::optional<std::size_t> TieredCodec::put_frame(Bytes plane, std::size_t size_to_beat,
                                                  std::byte* out) {
  constexpr std::size_t length_bytes = sizeof(std::uint16_t);
  if (size_to_beat <= length_bytes) return std::nullopt;
  if (!compressor_) compressor_.emplace(Compressor::Kind::entropy_only);
  const std::span frame(buffer(first_rest_buffer), size_to_beat - length_bytes - 1);
  const std::optional<std::size_t> size = compressor_->compress(plane, frame);
  if (!size) return std::nullopt;
  store(out, static_cast<std::uint16_t>(*size));
  copy_bytes(frame.first(*size), out + length_bytes);
  return length_bytes + *size;
}

std::size_t TieredCodec::put_plane(std::span<std::byte> plane, std::byte* out) {
  constexpr std::size_t most_distinct_for_tiers = 40; // of about 64; noise has some 57
  std::bitset<256> seen;
  std::byte differing{};
  const std::size_t step = sampling_step(plane.size(), 64);
  for (std::size_t at = 0; at < plane.size(); at += step) {
    seen.set(std::to_integer<std::size_t>(plane[at]));
    differing |= plane[at] ^ plane[0];
  }
  const auto as = [&](PlaneForm form, std::size_t size) {
    *out = static_cast<std::byte>(form);
    return 1 + size;
  };
  if (differing == std::byte{0} && std::memcmp(&plane[0], &plane[0] + 1, plane.size() - 1) == 0) {
    out[1] = plane[0];
    return as(PlaneForm::constant, 1);
  }
  if (seen.count() <= most_distinct_for_tiers) {
    const std::optional<std::size_t> tiers = put_tiers(plane, out + 1);
    // Tiers suit a few common values. For many, as in the second moments of an embedding, Huffman
    // coding saves enough to be worth its time.
    if (!tiers || *tiers > plane.size() / 16 * 11) {
      const auto frame = put_frame(plane, tiers.value_or(plane.size()), out + 1);
      if (frame) return as(PlaneForm::frame, *frame);
    }
    if (tiers) return as(PlaneForm::tiers, *tiers);
  }
  const bool odd = (plane[0] & std::byte{1}) != std::byte{0};
  if ((differing & std::byte{1}) == std::byte{0} && fold(plane, odd, out + 1, set_)) {
    return as(odd ? PlaneForm::odd : PlaneForm::even, plane.size() - folded_bytes(plane.size()));
  }
  copy_bytes(plane, out + 1);
  return as(PlaneForm::raw, plane.size());
}

std::optional<std::size_t> TieredCodec::encode(Bytes block, unsigned width,
                                               std::span<std::byte> out) {
  if (out.empty()) return std::nullopt;
  out[0] = static_cast<std::byte>(width);
  std::span rest = out.subspan(1);
  const std::array planes{buffer(0), buffer(1), buffer(2), buffer(3)};
  while (block.size() >= width) {
    const std::size_t count = std::min(block.size() / width, slab_elements);
    split_planes(width, take(block, count * width).data(), count, planes.data(), set_);
    for (unsigned i = 0; i < width; ++i) {
      std::byte* place = rest.size() > count ? rest.data() : buffer(coded_buffer);
      const std::size_t size = put_plane({planes[i], count}, place);
      if (size > rest.size()) return std::nullopt;
      if (place != rest.data()) copy_bytes({place, size}, rest.data());
      rest = rest.subspan(size);
    }
  }
  if (rest.size() < block.size()) return std::nullopt;
  copy_bytes(block, rest.data());
  return out.size() - rest.size() + block.size();
}

// Whatever the codes say, a tier reads no more of a buffer than its own values would fill.
void TieredCodec::take_tiers(Bytes& stored, std::span<std::byte> plane) {
  const auto tier_count = std::to_integer<std::size_t>(take(stored, 1)[0]);
  if (tier_count < 1 || tier_count > most_tiers) malformed("a plane has {} tiers", tier_count);
  std::array<const std::byte*, most_tiers> headers{};
  std::array<std::size_t, most_tiers + 1> counts{plane.size()};
  for (std::size_t tier = 0; tier < tier_count; ++tier) {
    headers[tier] =
        take(stored, tier_header_bytes + groups_of(counts[tier]) * group_code_bytes).data();
    counts[tier + 1] = load<std::uint16_t>(headers[tier] + tier_symbols);
    if (counts[tier + 1] > counts[tier]) malformed("a tier passes on more values than it has");
  }
  const auto values_of = [&](std::size_t tier) {
    return tier == 0 ? plane.data() : buffer(first_rest_buffer + tier % 2);
  };
  copy_bytes(take(stored, counts[tier_count]), values_of(tier_count));
  for (std::size_t tier = tier_count; tier-- > 0;) {
    const std::size_t passed =
        tier_unpacker(set_)(headers[tier] + tier_header_bytes, groups_of(counts[tier]),
                            headers[tier], values_of(tier + 1), values_of(tier));
    if (passed != counts[tier + 1]) malformed("a tier's codes contradict its count");
  }
}

const std::byte* TieredCodec::take_plane(Bytes& stored, std::span<std::byte> spare) {
  switch (const auto form = static_cast<PlaneForm>(take(stored, 1)[0])) {
  case PlaneForm::raw: return take(stored, spare.size()).data();
  case PlaneForm::constant:
    std::memset(spare.data(), std::to_integer<int>(take(stored, 1)[0]), spare.size());
    break;
  case PlaneForm::even:
  case PlaneForm::odd:
    unfold(take(stored, spare.size() - folded_bytes(spare.size())).data(), form == PlaneForm::odd,
           spare, set_);
    break;
  case PlaneForm::tiers: take_tiers(stored, spare); break;
  case PlaneForm::frame:
    if (!decompressor_) decompressor_.emplace();
    decompressor_->decompress(
        take(stored, load<std::uint16_t>(take(stored, sizeof(std::uint16_t)).data())), spare);
    break;
  default: malformed("a plane has the unknown form {}", static_cast<unsigned>(form));
  }
  return spare.data();
}

void TieredCodec::decode(Bytes stored, std::span<std::byte> out) {
  const auto width = std::to_integer<unsigned>(take(stored, 1)[0]);
  if (width != 2 && width != 4) malformed("the block has {} planes", width);
  while (out.size() >= width) {
    const std::size_t count = std::min(out.size() / width, slab_elements);
    std::array<const std::byte*, 4> planes{};
    for (unsigned i = 0; i < width; ++i) planes[i] = take_plane(stored, {buffer(i), count});
    join_planes(width, planes.data(), count, out.data(), set_);
    out = out.subspan(count * width);
  }
  take_remainder(stored, out);
}

} // namespace dscheckpoint::format
