// The public engine, as dscheckpoint.aio uses it.
#include "python/native/binding.hpp"

#include "aio/system.hpp"
#include "base/failure.hpp"
#include "dscheckpoint/aio.hpp"

#include <algorithm>

namespace dscheckpoint::python {
namespace {

aio::Stream open_shared(aio::Engine& engine, const std::filesystem::path& path, bool writing) {
  if (!writing) return engine.open(path, aio::Mode::read);
  try {
    return engine.open(path, aio::Mode::update);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::exists) throw;
    return engine.open(path, aio::Mode::update); // the writer of another part has just created it
  }
}

// One read or write of a named file, from its open to its close. No space is reserved, because that
// empties the file first, and others may be writing their parts of it.
class FileTransfer {
public:
  // With `buffer`, the bytes are the start of it, and are not copied.
  FileTransfer(aio::Engine& engine, std::filesystem::path path, bool writing, std::uint64_t offset,
               std::span<std::byte> bytes, aio::Buffer* buffer, nb::object owner)
      : owner_(std::move(owner)), path_(std::move(path)), writing_(writing), offset_(offset),
        bytes_(bytes) {
    const ReleasedGil released;
    aio::Stream stream = open_shared(engine, path_, writing);
    const auto start = [&] {
      if (buffer == nullptr) {
        return writing ? stream.write(offset, bytes) : stream.read(offset, bytes);
      }
      return writing ? stream.write(offset, *buffer, bytes.size())
                     : stream.read(offset, *buffer, bytes.size());
    };
    open_ = std::make_unique<Open>(Open{stream, start()});
  }
  FileTransfer(const FileTransfer&) = delete;
  FileTransfer& operator=(const FileTransfer&) = delete;

  ~FileTransfer() {
    // A forked child has no workers, and would wait for them for ever.
    if (process_ != aio::process_id()) [[maybe_unused]]
      const Open* leaked = open_.release();
  }

  // A second call has the outcome of the first.
  void finish(bool durable, bool validate) {
    if (const std::unique_ptr<Open> open = std::move(open_)) {
      try {
        open->request.wait();
        if (writing_ && durable) open->stream.sync();
        if (validate) compare(open->stream);
        open->stream.close();
      } catch (...) {
        failure_ = std::current_exception();
      }
    }
    if (failure_) std::rethrow_exception(failure_);
  }

private:
  struct Open {
    aio::Stream stream;
    aio::Request request;
  };

  void compare(aio::Stream& stream) const {
    aio::Buffer stored(std::min(bytes_.size(), std::size_t{16} << 20));
    for (std::size_t done = 0; done < bytes_.size(); done += stored.size()) {
      const auto part = bytes_.subspan(done, std::min(stored.size(), bytes_.size() - done));
      stream.read(offset_ + done, stored, part.size()).wait();
      if (std::equal(part.begin(), part.end(), stored.data())) continue;
      const auto same = std::mismatch(part.begin(), part.end(), stored.data()).first - part.begin();
      throw Error(Fault{.kind = ErrorKind::damaged,
                        .cause = "the file differs from the buffer",
                        .operation = "validate",
                        .path = to_utf8(path_),
                        .offset = offset_ + done + static_cast<std::uint64_t>(same),
                        .advice = "Leave both alone until wait() returns, and check the device"});
    }
  }

  nb::object owner_; // of the memory, so it goes after the request
  std::filesystem::path path_;
  bool writing_;
  std::uint64_t offset_;
  std::span<std::byte> bytes_;
  std::uint64_t process_ = aio::process_id();
  std::unique_ptr<Open> open_;
  std::exception_ptr failure_;
};

void start_transfer(FileTransfer* self, aio::Engine& engine, const std::filesystem::path& path,
                    bool writing, std::uint64_t offset, std::uintptr_t address,
                    std::size_t size_bytes, aio::Buffer* buffer, const nb::object& owner) {
  auto* data = reinterpret_cast<std::byte*>(address); // NOLINT(*-int-to-ptr)
  new (self) FileTransfer(engine, path, writing, offset, {data, size_bytes}, buffer, owner);
}

} // namespace

void bind_transfers(nb::module_& module) {
  nb::class_<aio::Engine>(module, "Engine")
      .def(nb::init<const IoOptions&>())
      .def("statistics", [](const aio::Engine& self) { return to_python(self.statistics()); });
  nb::class_<aio::Buffer>(module, "Buffer", nb::is_weak_referenceable())
      .def(nb::init<std::size_t>())
      .def("address",
           [](const aio::Buffer& self) { return reinterpret_cast<std::uintptr_t>(self.data()); })
      .def("lock", &aio::Buffer::lock, Released());
  nb::class_<FileTransfer>(module, "Transfer")
      .def("__init__", start_transfer, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg().none(), nb::arg())
      .def("finish", &FileTransfer::finish, Released());
}

} // namespace dscheckpoint::python
