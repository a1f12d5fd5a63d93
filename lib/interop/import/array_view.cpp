#include "interop/import/array_view.hpp"

#include "base/failure.hpp"
#include "base/numbers.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>

namespace dscheckpoint::interop {

namespace {

struct ViewAxis {
  std::uint64_t length;
  std::uint64_t source_stride; // in bytes
  std::uint64_t target_stride;
};

template <class Size>
void scatter_runs(std::span<const ViewAxis> axes, const std::byte* from, std::byte* to, Size size) {
  const ViewAxis axis = axes.front();
  for (std::uint64_t i = 0; i < axis.length; ++i) {
    const std::byte* source = from + i * axis.source_stride;
    std::byte* target = to + i * axis.target_stride;
    if (axes.size() == 1) {
      std::memcpy(target, source, size);
    } else {
      scatter_runs(axes.subspan(1), source, target, size);
    }
  }
}

// A view as runs of bytes that are contiguous in the storage, and the axes along which they lie.
class ScatteredView final : public Source {
public:
  ScatteredView(Region storage, std::vector<ViewAxis> axes, std::uint64_t run_bytes,
                std::shared_ptr<SlabCache> cache)
      : storage_(std::move(storage)), axes_(std::move(axes)), run_bytes_(run_bytes),
        cache_(std::move(cache)), slab_bytes_(cache_->slab_bytes()),
        reads_runs_(run_bytes_ >= worth_a_read_bytes) {
    // Each step back inflates the storage again, so such a view is gathered whole if it may be.
    if (storage_.deflated && !runs_forwards()) {
      if (storage_.size_bytes > slab_bytes_) {
        slab_bytes_ = std::min<std::uint64_t>(storage_.size_bytes, cache_->large_slab_bytes());
      }
      reads_runs_ = reads_runs_ && run_bytes_ >= slab_bytes_;
    }
    while (cut_ + 1 < axes_.size() && axes_[cut_].target_stride > slab_bytes_) ++cut_;
  }

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    while (!out.empty()) {
      const std::size_t done = reads_runs_ ? read_run(offset, out) : read_slab(offset, out);
      offset += done;
      out = out.subspan(done);
    }
  }

  void check_unchanged() const override { storage_.source->check_unchanged(); }

private:
  static constexpr std::uint64_t worth_a_read_bytes = 4096;
  static constexpr std::uint64_t window_bytes = 1 << 20;

  // Whether each run lies after the one before it in the storage.
  [[nodiscard]] bool runs_forwards() const {
    std::uint64_t span_bytes = run_bytes_;
    for (auto axis = axes_.rbegin(); axis != axes_.rend(); ++axis) {
      if (axis->source_stride < span_bytes) return false;
      span_bytes += (axis->length - 1) * axis->source_stride;
    }
    return true;
  }

  [[nodiscard]] std::uint64_t source_offset(std::uint64_t offset) const {
    std::uint64_t place = offset % run_bytes_;
    for (const ViewAxis& axis : axes_) {
      place += offset / axis.target_stride % axis.length * axis.source_stride;
    }
    return place;
  }

  [[nodiscard]] std::size_t read_run(std::uint64_t offset, std::span<std::byte> out) const {
    const std::size_t size = std::min<std::uint64_t>(out.size(), run_bytes_ - offset % run_bytes_);
    storage_.read(source_offset(offset), out.first(size));
    return size;
  }

  // A slab is a range of the axis `cut_`, and all of the axes inside it.
  [[nodiscard]] std::size_t read_slab(std::uint64_t offset, std::span<std::byte> out) const {
    std::vector<ViewAxis> axes(axes_.begin() + static_cast<std::ptrdiff_t>(cut_), axes_.end());
    ViewAxis& cut = axes.front();
    const std::uint64_t step = std::max<std::uint64_t>(1, slab_bytes_ / cut.target_stride);
    const std::uint64_t index = offset / cut.target_stride % cut.length;
    const std::uint64_t start =
        round_down(offset, cut.target_stride) - index % step * cut.target_stride;
    cut.length = std::min(step, cut.length - round_down(index, step));
    const std::uint64_t size = cut.length * cut.target_stride;
    std::vector<std::byte> window;
    if (offset == start && size <= out.size()) {
      gather(axes, source_offset(start), out.data(), window);
      return size;
    }
    const std::size_t part = std::min<std::uint64_t>(out.size(), start + size - offset);
    cache_->read({token_, start, size}, offset - start, out.first(part),
                 [&](std::byte* slab) { gather(axes, source_offset(start), slab, window); });
    return part;
  }

  // Halves the box along its widest stride until one read yields it with little waste. The reads
  // thus go forwards through the storage.
  void gather(std::vector<ViewAxis>& axes, std::uint64_t from, std::byte* to,
              std::vector<std::byte>& window) const {
    cache_->poll();
    std::uint64_t span_bytes = run_bytes_;
    ViewAxis* widest = nullptr;
    for (ViewAxis& axis : axes) {
      if (axis.length == 1) continue;
      span_bytes += (axis.length - 1) * axis.source_stride;
      if (widest == nullptr || axis.source_stride > widest->source_stride) widest = &axis;
    }
    if (widest == nullptr) return storage_.read(from, {to, run_bytes_});
    const ViewAxis whole = *widest;
    const std::uint64_t inner_bytes = span_bytes - (whole.length - 1) * whole.source_stride;
    if (span_bytes <= window_bytes && whole.source_stride <= inner_bytes + worth_a_read_bytes) {
      window.resize(std::max<std::uint64_t>(window.size(), span_bytes));
      storage_.read(from, std::span(window).first(span_bytes));
      return scatter(axes, window.data(), to);
    }
    const std::uint64_t half = widest->length = whole.length / 2;
    gather(axes, from, to, window);
    widest->length = whole.length - half;
    gather(axes, from + half * whole.source_stride, to + half * whole.target_stride, window);
    widest->length = whole.length;
  }

  void scatter(std::vector<ViewAxis> axes, const std::byte* from, std::byte* to) const {
    std::erase_if(axes, [](const ViewAxis& axis) { return axis.length == 1; });
    // A size known at compile time turns each memcpy into one move.
    switch (run_bytes_) {
    case 1: return scatter_runs(axes, from, to, std::integral_constant<std::size_t, 1>{});
    case 2: return scatter_runs(axes, from, to, std::integral_constant<std::size_t, 2>{});
    case 4: return scatter_runs(axes, from, to, std::integral_constant<std::size_t, 4>{});
    case 8: return scatter_runs(axes, from, to, std::integral_constant<std::size_t, 8>{});
    default: return scatter_runs(axes, from, to, run_bytes_);
    }
  }

  Region storage_;
  std::vector<ViewAxis> axes_; // outermost first
  std::uint64_t run_bytes_;
  std::shared_ptr<SlabCache> cache_;
  std::uint64_t slab_bytes_;
  bool reads_runs_; // each by itself, with no slab
  std::shared_ptr<const void> token_ = std::make_shared<char>();
  std::size_t cut_ = 0;
};

bool is_complex(DType dtype) {
  return dtype == DType::c32 || dtype == DType::c64 || dtype == DType::c128;
}

class RecodedView final : public Source {
public:
  RecodedView(Region elements, const Recoding& recoding)
      : elements_(std::move(elements)), recoding_(recoding),
        element_bytes_(element_bits(recoding.dtype) / 8),
        number_bytes_(element_bytes_ / (is_complex(recoding.dtype) ? 2 : 1)) {}

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    const std::uint64_t start = round_down(offset, element_bytes_);
    const std::uint64_t end = round_up(offset + out.size(), element_bytes_);
    if (end - start != out.size()) {
      std::vector<std::byte> whole(end - start);
      read(start, whole);
      std::memcpy(out.data(), whole.data() + (offset - start), out.size());
      return;
    }
    elements_.read(offset, out);
    for (std::size_t at = 0; at < out.size(); at += number_bytes_) {
      const std::span number = out.subspan(at, number_bytes_);
      if (recoding_.big_endian) std::ranges::reverse(number);
      const bool conjugate = recoding_.conjugate && at % element_bytes_ != 0;
      if (recoding_.negate != conjugate) number.back() ^= std::byte{0x80};
    }
  }

  void check_unchanged() const override { elements_.source->check_unchanged(); }

private:
  Region elements_;
  Recoding recoding_;
  std::size_t element_bytes_;
  std::size_t number_bytes_;
};

// The axes from the innermost to the outermost. As under torch.preserve_format, a broadcast axis
// keeps its place, and so do axes that the strides do not tell apart.
std::vector<std::size_t> axes_by_stride(const ArrayView& view) {
  std::vector<std::size_t> order(view.shape.size());
  std::iota(order.rbegin(), order.rend(), std::size_t{0});
  for (std::size_t start = 1; start < order.size(); ++start) {
    for (std::size_t moving = start, earlier = start; earlier-- > 0;) {
      const std::pair inner(view.strides[order[earlier]], view.shape[order[earlier]]);
      const std::pair outer(view.strides[order[moving]], view.shape[order[moving]]);
      if (inner.first == 0 || outer.first == 0) continue;
      if (inner.first < outer.first) break;
      if (inner > outer) std::swap(order[earlier], order[std::exchange(moving, earlier)]);
    }
  }
  return order;
}

} // namespace

ArrayView ArrayView::dense(std::uint64_t element_bytes, const Shape& shape, bool fortran_order) {
  ArrayView view{element_bytes, shape, Shape(shape.size())};
  std::uint64_t stride = 1;
  for (std::size_t i = 0; i < shape.size(); ++i) {
    const std::size_t axis = fortran_order ? i : shape.size() - 1 - i;
    view.strides[axis] = stride;
    stride *= shape[axis];
  }
  return view;
}

std::uint64_t ArrayView::reach_bytes() const {
  if (strides.size() != shape.size()) malformed("it needs one stride for each dimension");
  if (element_bytes == 0 || std::ranges::find(shape, 0U) != shape.end()) return 0;
  const std::uint64_t limit = limits::max_total_bytes / element_bytes;
  std::uint64_t last = offset;
  for (std::size_t axis = 0; axis < shape.size() && last < limit; ++axis) {
    const std::uint64_t steps = shape[axis] - 1;
    last = steps > 0 && strides[axis] > limit / steps ? limit : last + steps * strides[axis];
  }
  if (last >= limit) malformed("its offset and strides overflow");
  return (last + 1) * element_bytes;
}

bool ArrayView::is_dense() const {
  std::vector<std::pair<std::uint64_t, std::uint64_t>> axes; // stride, length
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (strides[axis] >= limits::max_total_bytes / 4) return false; // as readers require
    if (shape[axis] != 1) axes.emplace_back(strides[axis], shape[axis]);
  }
  std::ranges::sort(axes);
  std::uint64_t step = 1;
  return std::ranges::all_of(axes, [&](const auto& axis) {
    return axis.first == std::exchange(step, step * axis.second);
  });
}

Shape ArrayView::recorded_strides() const {
  if (strides.size() != shape.size() || std::ranges::find(shape, 0U) != shape.end()) return {};
  Shape packed = strides;
  if (!is_dense()) {
    for (std::uint64_t step = 1; const std::size_t axis : axes_by_stride(*this)) {
      packed[axis] = std::exchange(step, step * shape[axis]);
    }
  }
  return packed == dense(element_bytes, shape, false).strides ? Shape() : packed;
}

Region row_major(const Region& storage, const ArrayView& view,
                 const std::shared_ptr<SlabCache>& cache) {
  const std::uint64_t reach = view.reach_bytes();
  if (reach == 0) return storage.part(0, 0);
  const std::uint64_t start = view.offset * view.element_bytes;
  const Region used = storage.part(start, reach - start);
  const std::uint64_t size =
      byte_size(DType::u8, {byte_size(DType::u8, view.shape), view.element_bytes});
  std::vector<ViewAxis> axes;
  std::uint64_t run_bytes = view.element_bytes;
  std::uint64_t target_stride = run_bytes;
  for (std::size_t axis = view.shape.size(); axis-- > 0; target_stride *= view.shape[axis]) {
    if (view.shape[axis] == 1) continue;
    const std::uint64_t stride = view.strides[axis] * view.element_bytes;
    if (axes.empty() && stride == run_bytes) {
      run_bytes *= view.shape[axis];
    } else {
      axes.insert(axes.begin(), {view.shape[axis], stride, target_stride});
    }
  }
  if (axes.empty()) return used;
  return {std::make_shared<ScatteredView>(used, std::move(axes), run_bytes, cache), 0, size};
}

Region recoded(const Region& elements, const Recoding& recoding) {
  const DType dtype = recoding.dtype;
  const bool has_sign_bit = is_complex(dtype) || dtype == DType::f16 || dtype == DType::bf16 ||
                            dtype == DType::f32 || dtype == DType::f64;
  if (recoding.negate && !has_sign_bit) {
    refuse("a negated view of {} is not supported; call resolve_neg() on it", to_string(dtype));
  }
  const bool swaps = recoding.big_endian && element_bits(dtype) > 8;
  if (!swaps && !recoding.negate && !(recoding.conjugate && is_complex(dtype))) return elements;
  return {std::make_shared<RecodedView>(elements, recoding), 0, elements.size_bytes};
}

} // namespace dscheckpoint::interop
