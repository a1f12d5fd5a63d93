// A repair of the manifest against a save to the same path.
#include "aio/forwarding_os.hpp"
#include "faults/scenarios.hpp"
#include "support/scratch.hpp"

#include <catch2/catch.hpp>

#include <fstream>

namespace dscheckpoint::testing {
namespace {

// Runs `intrude` at the last moment before a file is renamed to manifest.json.
class BeforeManifestRename final : public aio::ForwardingOs {
public:
  explicit BeforeManifestRename(std::function<void()> intrude)
      : ForwardingOs(aio::native_os()), intrude_(std::move(intrude)) {}

  aio::Status rename(const aio::Path& from, const aio::Path& to, bool replace) override {
    if (to.filename() == "manifest.json") intrude_();
    return ForwardingOs::rename(from, to, replace);
  }

private:
  std::function<void()> intrude_;
};

} // namespace

TEST_CASE("a repair never puts the old manifest over one that a save has just committed",
          "[repair]") {
  const Scratch scratch;
  const aio::Path path = scratch / "checkpoint";
  const SaveOptions overwriting = small_save(small_io(aio::native_os()), true);
  save(model(1).contents(), path, overwriting);
  std::ofstream(path / "manifest.json", std::ios::app) << '\n'; // which a repair can undo

  std::string new_id;
  const auto os = std::make_shared<BeforeManifestRename>(
      [&] { new_id = save(model(2).contents(), path, overwriting).id; });
  CHECK_THROWS_WITH(repair(path, {.io = small_io(os)}), Catch::Contains("was replaced"));
  CHECK(Reader(path).manifest().id == new_id);
  CHECK(verify(path).ok());
}

} // namespace dscheckpoint::testing
