#include "dscheckpoint/cuda.hpp"

#include "base/failure.hpp"
#include "device/strided.hpp"

namespace dscheckpoint::cuda {
namespace {

template <class View>
View view_of(const std::shared_ptr<device::Stream>& stream, const void* first,
             std::uint64_t size_bytes, std::vector<ViewAxis> axes = {}) {
  if (size_bytes == 0) return {};
  auto range = std::make_shared<device::Range>(stream, reinterpret_cast<std::uintptr_t>(first));
  if (axes.size() <= 1) return {std::move(range), 0, size_bytes};
  return {std::make_shared<device::StridedRange>(std::move(range), std::move(axes)), 0, size_bytes};
}

template <class View>
View strided_view_of(const std::shared_ptr<device::Stream>& stream, const void* first,
                     std::size_t element_bytes, const Shape& shape,
                     const std::vector<std::int64_t>& strides_bytes) {
  const Data checked = Data::strided(nullptr, element_bytes, shape, strides_bytes);
  std::vector<ViewAxis> axes = merged_axes(element_bytes, shape, strides_bytes);
  for (const ViewAxis& axis : axes) {
    if (axis.stride_bytes < 0) refuse("a view of GPU memory cannot have a negative stride");
  }
  return view_of<View>(stream, first, checked.size_bytes(), std::move(axes));
}

} // namespace

Transfers::Transfers(int device, CUstream_st* stream)
    : stream_(std::make_shared<device::Stream>(device)) {
  follow(stream);
}

void Transfers::follow(CUstream_st* stream) const { stream_->follow(stream); }

Data Transfers::data(const void* memory, std::uint64_t size_bytes) const {
  return view_of<Data>(stream_, memory, size_bytes);
}

Target Transfers::target(void* memory, std::uint64_t size_bytes) const {
  return view_of<Target>(stream_, memory, size_bytes);
}

Data Transfers::data(const void* first, std::size_t element_bytes, const Shape& shape,
                     const std::vector<std::int64_t>& strides_bytes) const {
  return strided_view_of<Data>(stream_, first, element_bytes, shape, strides_bytes);
}

Target Transfers::target(void* first, std::size_t element_bytes, const Shape& shape,
                         const std::vector<std::int64_t>& strides_bytes) const {
  return strided_view_of<Target>(stream_, first, element_bytes, shape, strides_bytes);
}

} // namespace dscheckpoint::cuda
