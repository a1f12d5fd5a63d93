// Turns the package's descriptions of memory into Data and Targets. binding.hpp has their forms.
#include "python/native/binding.hpp"

#include "format/endian.hpp"

#include <cstring>

namespace dscheckpoint::python {
namespace {

void* address_in(nb::handle number) {
  return reinterpret_cast<void*>(nb::cast<std::uintptr_t>(number)); // NOLINT(*-int-to-ptr)
}

// Memory that only Python code can reach, such as that of a device other than CUDA's.
class CallbackMemory final : public Source, public Sink {
public:
  explicit CallbackMemory(nb::handle move) : move_(move) {}

  void read(std::uint64_t offset, std::span<std::byte> out) const override { call(offset, out); }
  void write(std::uint64_t offset, std::span<const std::byte> bytes) override {
    call(offset, bytes);
  }

private:
  void call(std::uint64_t offset, std::span<const std::byte> bytes) const {
    const HeldGil held;
    try {
      call_python(move_, offset, reinterpret_cast<std::uintptr_t>(bytes.data()), bytes.size());
    } catch (const nb::python_error& error) {
      fail(ErrorKind::io, text("copying a tensor failed: {}", nb::repr(error.value()).c_str()));
    }
  }

  nb::handle move_;
};

class FreshArray final : public Sink {
public:
  FreshArray(aio::FreshMemory& memory, void* data, std::size_t size_bytes)
      : memory_(memory), data_(static_cast<std::byte*>(data)) {
    memory.add({data_, size_bytes});
  }

  // An ordinary copy is the fastest here, as the zeroes that it replaces are in the cache.
  void write(std::uint64_t offset, std::span<const std::byte> bytes) override {
    std::memcpy(lend(offset, bytes.size()).data(), bytes.data(), bytes.size());
  }
  std::span<std::byte> lend(std::uint64_t offset, std::size_t size_bytes) override {
    return memory_.prepare({data_ + offset, size_bytes});
  }

private:
  aio::FreshMemory& memory_;
  std::byte* data_;
};

// Takes BF16 elements for a target of F32. Each becomes the upper half of its target element, so
// the widening is exact, and works even where a write cuts an element in two.
class WidenedArray final : public Sink {
public:
  explicit WidenedArray(Target wide) : wide_(std::move(wide)) {}

  void write(std::uint64_t offset, std::span<const std::byte> bytes) override {
    if (offset % 2 != 0) {
      wide_.write(2 * offset++ + 1, bytes.first(1));
      bytes = bytes.subspan(1);
    }
    std::array<float, 16 << 10> run; // NOLINT(*-member-init): it is filled before each use
    while (bytes.size() >= 2) {
      const std::size_t count = std::min(run.size(), bytes.size() / 2);
      for (std::size_t i = 0; i < count; ++i) {
        run[i] =
            std::bit_cast<float>(std::uint32_t{format::load<std::uint16_t>(&bytes[2 * i])} << 16U);
      }
      wide_.write(2 * offset, std::as_bytes(std::span(run).first(count)));
      offset += 2 * count;
      bytes = bytes.subspan(2 * count);
    }
    if (!bytes.empty()) wide_.write(2 * offset, std::array{std::byte{}, std::byte{}, bytes[0]});
  }

private:
  Target wide_;
};

CUstream_st* stream_in(nb::handle number) { return static_cast<CUstream_st*>(address_in(number)); }

template <class View, class... Layout>
View make_view(const cuda::Transfers* gpu, void* address, const Layout&... layout) {
  if (gpu != nullptr) {
    if constexpr (std::is_same_v<View, Data>) {
      return gpu->data(address, layout...);
    } else {
      return gpu->target(address, layout...);
    }
  }
  if constexpr (sizeof...(layout) == 1) {
    return View(address, layout...);
  } else {
    return View::strided(address, layout...);
  }
}

template <class View>
View view_from(nb::handle memory, std::uint64_t size_bytes, const cuda::Transfers* gpu = nullptr) {
  if (nb::isinstance<nb::int_>(memory)) return make_view<View>(gpu, address_in(memory), size_bytes);
  if (!nb::isinstance<nb::tuple>(memory)) {
    return View(std::make_shared<CallbackMemory>(memory), 0, size_bytes);
  }
  if (nb::len(memory) == 2) {
    return view_from<View>(memory[1], size_bytes, nb::cast<const cuda::Transfers*>(memory[0]));
  }
  return make_view<View>(gpu, address_in(memory[0]), nb::cast<std::size_t>(memory[1]),
                         nb::cast<Shape>(memory[2]),
                         nb::cast<std::vector<std::int64_t>>(memory[3]));
}

} // namespace

Data data_from(nb::handle memory, std::uint64_t size_bytes) {
  return view_from<Data>(memory, size_bytes);
}

Target target_from(nb::handle memory, std::uint64_t size_bytes, aio::FreshMemory& fresh) {
  if (nb::isinstance<nb::dict>(memory)) {
    const Target wide(address_in(memory["widen"]), 2 * size_bytes);
    return {std::make_shared<WidenedArray>(wide), 0, size_bytes};
  }
  if (nb::isinstance<nb::list>(memory)) {
    const nb::object inner = memory[0];
    if (!nb::isinstance<nb::tuple>(inner)) {
      return {std::make_shared<FreshArray>(fresh, address_in(inner), size_bytes), 0, size_bytes};
    }
    // A dense layout covers exactly these bytes.
    fresh.add({static_cast<std::byte*>(address_in(inner[0])), size_bytes});
    return view_from<Target>(inner, size_bytes);
  }
  return view_from<Target>(memory, size_bytes);
}

void bind_cuda(nb::module_& module) {
  nb::class_<cuda::Transfers>(module, "CudaTransfers")
      .def("__init__",
           [](cuda::Transfers* self, int device, nb::handle stream) {
             new (self) cuda::Transfers(device, stream_in(stream));
           })
      .def("follow",
           [](const cuda::Transfers& self, nb::handle stream) { self.follow(stream_in(stream)); });
}

} // namespace dscheckpoint::python
