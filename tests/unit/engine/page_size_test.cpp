// The public engine where the OS's pages are larger than 4096 bytes.
#include "aio/engine.hpp"
#include "aio/forwarding_os.hpp"
#include "unit/common.hpp"

#include <mutex>

namespace dscheckpoint::testing {
namespace {

// Records which pages are written through a handle for direct I/O, and which through another.
class PageRecorder final : public aio::ForwardingOs {
public:
  explicit PageRecorder(std::size_t page_bytes)
      : ForwardingOs(aio::native_os()), page_bytes_(page_bytes) {}

  aio::Status make_queue(Backend, unsigned depth, std::unique_ptr<aio::Queue>& out) override {
    out = aio::make_thread_queue(*this, depth);
    return {};
  }

  aio::Status open(const aio::Path& path, aio::Access access, bool direct, aio::Handle& out,
                   aio::Status& direct_status) override {
    const aio::Status status = ForwardingOs::open(path, access, false, out, direct_status);
    if (direct) direct_handle_ = out;
    return status;
  }

  aio::Completion transfer(const aio::Operation& operation) override {
    const std::lock_guard lock(mutex_);
    const std::uint64_t last = (operation.offset + operation.size_bytes - 1) / page_bytes_;
    for (std::uint64_t number = operation.offset / page_bytes_; number <= last; ++number) {
      (operation.handle == direct_handle_ ? direct_pages : cached_pages).insert(number);
    }
    return ForwardingOs::transfer(operation);
  }

  std::set<std::uint64_t> direct_pages;
  std::set<std::uint64_t> cached_pages;

private:
  std::size_t page_bytes_;
  aio::Handle direct_handle_ = -1;
  std::mutex mutex_;
};

TEST_CASE("direct and buffered writes never share a page of the OS", "[engine][concurrent]") {
  const std::size_t page_bytes = page * GENERATE(1U, 4U, 16U);
  const Scratch scratch;
  const auto os = std::make_shared<PageRecorder>(page_bytes);
  aio::Engine engine = aio::engine_for_pages({.block_size_bytes = 3 * page, .os = os}, page_bytes);
  aio::Stream stream = engine.open(scratch / "file", aio::Mode::create);

  // Requests side by side, all in flight together, whose ends fall on and between 4096-byte pages.
  std::string bytes = random_bytes(12 * page_bytes + 9, 1);
  const Shape ends{page_bytes + page,  3 * page_bytes + page + 5, 5 * page_bytes,
                   7 * page_bytes - 1, 9 * page_bytes + 2 * page, bytes.size()};
  std::vector<aio::Request> requests;
  for (std::uint64_t start = 0; const std::uint64_t end : ends) {
    requests.push_back(stream.write(start, span_of(bytes).subspan(start, end - start)));
    start = end;
  }
  stream.close();

  CHECK(same(read_file(scratch / "file"), bytes));
  CHECK(os->direct_pages.size() >= 8);
  for (const std::uint64_t number : os->cached_pages) CHECK(os->direct_pages.count(number) == 0);
}

} // namespace
} // namespace dscheckpoint::testing
