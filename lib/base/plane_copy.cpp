#include "base/plane_copy.hpp"

#include "base/stream_copy.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

namespace dscheckpoint {
namespace {

// Copies one run at a time. With `Width`, the size of a run, known here, that is a single move.
template <std::size_t Width>
void copy_plane_by_runs(const CopyPlane& plane, const std::byte* from, std::byte* to) {
  const std::size_t run_bytes = Width == 0 ? plane.run_bytes : Width;
  const bool down_is_inner = plane.down.length >= std::min<std::int64_t>(plane.across.length, 8);
  const CopyAxis inner = down_is_inner ? plane.down : plane.across;
  const CopyAxis outer = down_is_inner ? plane.across : plane.down;
  const std::int64_t strip_length = outer.length == 1 ? inner.length : 32;
  for (std::int64_t strip = 0; strip < inner.length; strip += strip_length) {
    const std::int64_t end = std::min(strip + strip_length, inner.length);
    for (std::int64_t i = 0; i < outer.length; ++i) {
#ifdef __GNUC__
#pragma GCC unroll 4
#endif
      for (std::int64_t j = strip; j < end; ++j) {
        std::memcpy(to + i * outer.to + j * inner.to, from + i * outer.from + j * inner.from,
                    run_bytes);
      }
    }
  }
}

template <std::size_t Width>
void copy_by_runs(const CopyPlane& plane, const std::byte* from, std::byte* to) {
  for (std::int64_t i = 0; i < plane.repeat.length; ++i) {
    copy_plane_by_runs<Width>(plane, from + i * plane.repeat.from, to + i * plane.repeat.to);
  }
}

#if defined(__clang__) || (defined(__GNUC__) && __GNUC__ >= 12)
#define DSCHECKPOINT_VECTOR_SHUFFLES

// The compiler maps these vectors to SSE2 or NEON, which every supported processor has.
template <class Element, std::size_t RowBytes> struct SquareTile {
  typedef Element Row __attribute__((vector_size(RowBytes)));
  static constexpr std::size_t edge = RowBytes / sizeof(Element);
  using Rows = Row[edge]; // std::array would drop the attribute

  template <std::size_t Half, std::size_t... Lane>
  static Row interleaved(Row one, Row other, std::index_sequence<Lane...> /*lanes*/) {
    return __builtin_shufflevector(one, other, (Half * edge / 2 + Lane / 2 + Lane % 2 * edge)...);
  }

  // Interleaving the upper half of the rows with the lower, log2(edge) times, transposes them.
  template <std::size_t Done, std::size_t... I>
  [[gnu::always_inline]] static void finish(const Rows& rows, std::byte* to, std::int64_t to_stride,
                                            std::index_sequence<I...> all) {
    if constexpr (Done == edge) {
      (std::memcpy(to + std::int64_t{I} * to_stride, &rows[I], sizeof(Row)), ...);
    } else {
      const Rows next{interleaved<I % 2>(rows[I / 2], rows[I / 2 + edge / 2], all)...};
      finish<2 * Done>(next, to, to_stride, all);
    }
  }

  template <std::size_t... I>
  [[gnu::always_inline]] static void transpose(const std::byte* from, std::int64_t from_stride,
                                               std::byte* to, std::int64_t to_stride,
                                               std::index_sequence<I...> all) {
    Rows rows;
    (std::memcpy(&rows[I], from + std::int64_t{I} * from_stride, sizeof(Row)), ...);
    finish<1>(rows, to, to_stride, all);
  }
};

// Transposes planes that are contiguous across where they are read, and down where they are
// written, one block at a time.
//
// The rows of a matrix often lie a power of two apart. They then compete for a few cache sets, and
// the processor does not prefetch them. So each block is transposed into a compact buffer, from
// which its rows are written whole, and the next block is prefetched meanwhile.
template <class Element, std::size_t TileBytes> class Transposer {
public:
  Transposer(const CopyPlane& plane, const std::byte* from, std::byte* to)
      : across_(plane.across), down_(plane.down), repeat_(plane.repeat), from_(from), to_(to),
        most_across_(plane.reads_view ? view_run_bytes / width : row_major_run),
        most_down_(plane.reads_view ? row_major_run : view_run_bytes / width),
        writes_short_rows_(across_.to == down_.length * width && across_.to < 4 * line_bytes),
        streams_(!plane.reads_view && !writes_short_rows_ &&
                 repeat_.length * across_.length * down_.length * width >=
                     std::int64_t{least_streamed_bytes}) {}

  void run() {
    Block block = block_at(0, 0, 0);
    for (std::int64_t plane = 0; plane < repeat_.length; ++plane) {
      for (std::int64_t top = 0; top < down_.length; top += most_down_) {
        for (std::int64_t left = 0; left < across_.length; left += most_across_) {
          const Block next = block_at(plane, top, left + most_across_);
          copy(block, next);
          block = next;
        }
      }
    }
    if (streams_) finish_streaming();
  }

private:
  using Tile = SquareTile<Element, TileBytes>;
  static constexpr std::int64_t width = sizeof(Element);
  static constexpr std::int64_t edge = Tile::edge;
  static constexpr std::int64_t line_bytes = 64;
  // A block's largest extent along the axis that is contiguous on each side.
  static constexpr std::int64_t view_run_bytes = 512;
  static constexpr std::int64_t row_major_run = 64; // elements

  struct Block {
    const std::byte* from = nullptr;
    std::byte* to = nullptr;
    std::int64_t across = 0;
    std::int64_t down = 0;
  };

  // A position past the end of an axis carries into the next axis; past the last plane, the block
  // is empty. A block that would be narrower than a tile moves back, and repeats a few elements.
  [[nodiscard]] Block block_at(std::int64_t plane, std::int64_t top, std::int64_t left) const {
    if (left >= across_.length) left = 0, top += most_down_;
    if (top >= down_.length) top = 0, ++plane;
    if (plane == repeat_.length) return {};
    left = std::min(left, across_.length - edge);
    top = std::min(top, down_.length - edge);
    return {from_ + plane * repeat_.from + top * down_.from + left * width,
            to_ + plane * repeat_.to + left * across_.to + top * width,
            std::min(most_across_, across_.length - left),
            std::min(most_down_, down_.length - top)};
  }

  [[gnu::always_inline]] static void prefetch(const std::byte* place) {
    __builtin_prefetch(place, 0, 2);
  }

  [[gnu::always_inline]] static void prefetch(const std::byte* first, std::int64_t size_bytes) {
    for (std::int64_t at = 0; at < size_bytes; at += line_bytes) prefetch(first + at);
    prefetch(first + size_bytes - 1);
  }

  // The arguments are copies, because a store of bytes might otherwise change them.
  void transpose(Block block, Block next, std::byte* out, std::int64_t out_stride) const {
    const std::int64_t in_stride = down_.from;
    const bool reads_short_rows = in_stride == next.across * width && in_stride < line_bytes;
    for (std::int64_t j = 0; j < block.down; j += edge) {
      const std::int64_t rows_ahead = std::min(edge, next.down - j);
      if (reads_short_rows && rows_ahead > 0) {
        prefetch(next.from + j * in_stride, rows_ahead * in_stride);
      }
      for (std::int64_t row = j; !reads_short_rows && row < j + rows_ahead; ++row) {
        prefetch(next.from + row * in_stride, next.across * width);
      }
      const std::int64_t y = std::min(j, block.down - edge);
      for (std::int64_t i = 0; i < block.across; i += edge) {
        const std::int64_t x = std::min(i, block.across - edge);
        Tile::transpose(block.from + y * in_stride + x * width, in_stride,
                        out + x * out_stride + y * width, out_stride,
                        std::make_index_sequence<Tile::edge>{});
      }
    }
  }

  void copy(Block block, Block next) {
    if (writes_short_rows_) {
      if (next.across > 0) prefetch(next.to, next.across * across_.to);
      return transpose(block, next, block.to, across_.to);
    }
    const std::int64_t row_bytes = block.down * width;
    const std::int64_t next_row_bytes = next.down * width;
    const std::int64_t out_stride = across_.to;
    if (row_bytes < line_bytes) { // no line could be written whole
      for (std::int64_t x = 0; x < next.across; ++x)
        prefetch(next.to + x * out_stride, next_row_bytes);
      return transpose(block, next, block.to, out_stride);
    }
    transpose(block, next, buffer_.data(), row_bytes);
    for (std::int64_t x = 0; x < block.across; ++x) {
      const std::byte* row = buffer_.data() + x * row_bytes;
      std::byte* out = block.to + x * out_stride;
      if (streams_) {
        // Only a line that a row covers in part has to be fetched.
        const std::byte* ahead = x < next.across ? next.to + x * out_stride : nullptr;
        const auto address = reinterpret_cast<std::uintptr_t>(ahead);
        if (address % line_bytes != 0) prefetch(ahead);
        if (ahead && (address + next_row_bytes) % line_bytes != 0) {
          prefetch(ahead + next_row_bytes - 1);
        }
        stream_lines({row, static_cast<std::size_t>(row_bytes)}, out);
      } else {
        if (x < next.across) prefetch(next.to + x * out_stride, next_row_bytes);
        std::memcpy(out, row, row_bytes);
      }
    }
  }

  CopyAxis across_;
  CopyAxis down_;
  CopyAxis repeat_;
  const std::byte* from_;
  std::byte* to_;
  std::int64_t most_across_;
  std::int64_t most_down_;
  bool writes_short_rows_; // without gaps, so that the destination is compact and needs no buffer
  bool streams_;           // past the cache
  std::array<std::byte, view_run_bytes * row_major_run> buffer_;
};
#endif

template <class Element>
void copy_elements(const CopyPlane& plane, const std::byte* from, std::byte* to) {
#ifdef DSCHECKPOINT_VECTOR_SHUFFLES
  constexpr std::int64_t width = sizeof(Element);
  if (plane.across.from == width && plane.down.to == width) {
    const std::int64_t shortest_bytes = std::min(plane.across.length, plane.down.length) * width;
    if (shortest_bytes >= 16) return Transposer<Element, 16>(plane, from, to).run();
    if constexpr (width == 1) { // for the nine values of a 3x3 kernel
      if (shortest_bytes >= 8) return Transposer<Element, 8>(plane, from, to).run();
    }
  }
#endif
  copy_by_runs<sizeof(Element)>(plane, from, to);
}

} // namespace

void copy_plane(const CopyPlane& plane, const std::byte* from, std::byte* to) {
  switch (plane.run_bytes) {
  case 1: return copy_elements<std::uint8_t>(plane, from, to);
  case 2: return copy_elements<std::uint16_t>(plane, from, to);
  case 4: return copy_elements<std::uint32_t>(plane, from, to);
  case 8: return copy_elements<std::uint64_t>(plane, from, to);
  case 16: return copy_by_runs<16>(plane, from, to);
  default: return copy_by_runs<0>(plane, from, to);
  }
}

} // namespace dscheckpoint
