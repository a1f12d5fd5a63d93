#include "faults/scenarios.hpp"

#include "aio/forwarding_os.hpp"
#include "aio/side_by_side.hpp"
#include "dscheckpoint/copy.hpp"
#include "faults/simulated_disk.hpp"
#include "format/galois.hpp"
#include "interop/foreign.hpp"
#include "support/foreign_files.hpp"
#include "support/scratch.hpp"

#include <algorithm>

namespace dscheckpoint::testing {

Holds judge(unsigned found, unsigned before) {
  if (found == new_generation) return Holds::after;
  if (found == before) return Holds::before;
  throw Wrong(found == 0 ? "what was there is gone" : "an unexpected generation is there");
}

namespace {

Tree joined(Tree first, Tree second) {
  first.merge(second);
  return first;
}

Tree below(const Tree& tree, const std::string& prefix) {
  Tree part;
  for (const auto& entry : tree) {
    if (entry.first.starts_with(prefix)) part.insert(entry);
  }
  return part;
}

// The folder "checkpoint", saved from a published model.
Tree saved(unsigned generation) {
  const auto disk = std::make_shared<SimulatedDisk>();
  write_tree(*disk, ".", model(generation).folder("source"));
  save_files({"source"}, "checkpoint", small_save(small_io(disk), false));
  return below(read_tree(*disk, "."), "checkpoint/");
}

// The folder "checkpoint", saved by a group with a piece index.
Tree saved_with_index(unsigned generation) {
  const auto disk = std::make_shared<SimulatedDisk>();
  const auto save_part = [&](std::size_t index) {
    const auto rank = static_cast<std::uint32_t>(index);
    SaveOptions options = small_save(small_io(disk), false);
    options.shard_size_bytes = 1 << 20;
    options.group = std::make_shared<Group>(rank, rank_count, "the job");
    options.most_listed_pieces = 0;
    save(model(generation).part_of(rank), "/checkpoint", options);
  };
  aio::side_by_side(rank_count, save_part, 1);
  return read_tree(*disk, ".");
}

using Saver = std::function<SaveResult(const Path& root, const Path& path, SaveOptions)>;

SaveResult save_memory(const Path&, const Path& path, const SaveOptions& options) {
  return save(model(new_generation).contents(), path, options);
}

SaveResult save_verified(const Path& root, const Path& path, SaveOptions options) {
  options.verify = true;
  options.compression = Compression::zstd;
  return save_memory(root, path, options);
}

SaveResult save_with_parity(const Path& root, const Path& path, SaveOptions options) {
  options.parity = 0.01; // one row
  options.shard_size_bytes = 1 << 20;
  return save_memory(root, path, options);
}

SaveResult save_folder(const Path& root, const Path& path, const SaveOptions& options) {
  return save_files({root / "source"}, path, options);
}

Tree torch_source() {
  const Model& source = model(new_generation);
  return {{"model.pt", torch_file(torch_pickle(source.tensors), source.tensors)},
          {"config.json", source.config}};
}

SaveResult save_converted(const Path& root, const Path& path, const SaveOptions& options) {
  return save_files({root / "model.pt", root / "config.json"}, path, options);
}

// The staging memory holds only part of the model, so both ways of capturing it are in use.
SaveResult save_in_background(const Path&, const Path& path, const SaveOptions& options) {
  BackgroundSaver saver({.staging_bytes = 2 * limits::page_bytes});
  return saver.save(model(new_generation).contents(), path, options, {"weight"}).wait();
}

template <Compression compression>
SaveResult save_planes(const Path&, const Path& path, SaveOptions options) {
  Contents contents = model(new_generation).contents();
  for (TensorData& tensor : contents.tensors) {
    tensor.dtype = DType::bf16;
    tensor.shape[0] /= 2;
  }
  options.io.block_size_bytes = 2 * limits::page_bytes; // a block of one page is never encoded
  options.compression = compression;
  return save(contents, path, options);
}

// The folder "base", of whose two shards the new generation wants only the second.
Tree saved_base() {
  Model mixed = model(old_generation);
  mixed.tensors["weight"] = model(new_generation).tensors.at("weight");
  const auto disk = std::make_shared<SimulatedDisk>();
  save(mixed.contents(), "base", small_save(small_io(disk), false));
  return read_tree(*disk, ".");
}

SaveResult save_on_base(const Path& root, const Path& path, SaveOptions options) {
  options.base = root / "base";
  SaveResult result = save_memory(root, path, options);
  const Statistics& said = result.statistics;
  if (result.reused_bytes == 0 && said.warnings.empty() && said.fallbacks.empty()) {
    throw Wrong("the base was passed over in silence");
  }
  return result;
}

Scenario saving(std::string name, const Tree& start, const Path& path, const Saver& saver) {
  const unsigned before = start.contains("checkpoint/manifest.json") ? old_generation : 0;
  const auto run = [=](const Place& place, bool overwrite) {
    return saver(place.root, place.root / path, small_save(place.io, overwrite)).statistics;
  };
  return {
      std::move(name), start, [=](const Place& place) { return run(place, before != 0); },
      [=](const Place& place) { return judge(generation_at(place.root / path, place.io), before); },
      [=](const Place& place) { run(place, true); }};
}

Scenario saving_incrementally() {
  Scenario scenario = saving("incremental save", saved_base(), "checkpoint", save_on_base);
  scenario.spare_folder = "base";
  scenario.observe = [destination = scenario.observe](const Place& place) {
    if (!verify(place.root / "base", place.io).ok()) throw Wrong("the base was harmed");
    return destination(place);
  };
  return scenario;
}

// Over the old generation, whose objects have the same sizes and so are looked at for reuse.
Scenario copying() {
  const auto disk = std::make_shared<SimulatedDisk>();
  save(model(old_generation).contents(), "checkpoint", small_save(small_io(disk), false));
  save(model(new_generation).contents(), "original", small_save(small_io(disk), false));
  return saving("copy", read_tree(*disk, "."), "checkpoint",
                [](const Path& root, const Path& path, const SaveOptions& options) {
                  const CopyOptions how{options.io, options.overwrite};
                  return SaveResult{.statistics =
                                        copy_checkpoints(root / "original", path, how).statistics};
                });
}

SaveResult save_sealed(const Path&, const Path& path, const SaveOptions& options) {
  return save(model(new_generation).sealed_contents(), path, options);
}

// Other programs may miss a file, but never find one of another save than the committed one.
Scenario sealing_over_sealed() {
  const auto disk = std::make_shared<SimulatedDisk>();
  save(model(old_generation).sealed_contents(), "checkpoint", small_save(small_io(disk), false));
  Scenario scenario =
      saving("overwrite with sealed files", read_tree(*disk, "."), "checkpoint", save_sealed);
  scenario.observe = [checkpoint = scenario.observe](const Place& place) {
    Holds holds = checkpoint(place);
    const Model& committed = model(holds == Holds::after ? new_generation : old_generation);
    const Tree tree = read_tree(*place.io.os, place.root / "checkpoint");
    for (const auto& [path, bytes] : Tree{{"config.json", committed.config},
                                          {"tensors/weight.bin", committed.tensors.at("weight")}}) {
      if (tree.contains(path) && tree.at(path) != bytes) throw Wrong(path + " is another save's");
      if (!tree.contains(path) && holds == Holds::after) holds = Holds::unpublished;
    }
    return holds;
  };
  scenario.moves_old_files = true;
  return scenario;
}

Scenario exporting(std::string name, const Tree& present, const Path& destination,
                   const std::function<Holds(const Tree&)>& examine) {
  const auto run = [=](const Place& place, bool overwrite) {
    const ExportOptions options{.io = place.io, .overwrite = overwrite};
    return export_files(place.root / "checkpoint", place.root / destination, options).statistics;
  };
  const bool overwrite = !present.empty();
  return {std::move(name), joined(saved(new_generation), present),
          [=](const Place& place) { return run(place, overwrite); },
          [=](const Place& place) { return examine(read_tree(*place.io.os, place.root)); },
          [=](const Place& place) { run(place, true); }};
}

// Its first write is refused, which makes an export start again in order.
Scenario in_order(Scenario scenario) {
  struct RefusingOnce final : aio::ForwardingOs {
    explicit RefusingOnce(std::shared_ptr<aio::Os> inner) : ForwardingOs(std::move(inner)) {}
    aio::Completion transfer(const aio::Operation& operation) override {
      const bool refused =
          operation.direction == aio::Direction::write && !has_refused.exchange(true);
      if (!refused) return ForwardingOs::transfer(operation);
      return {operation.tag, {aio::Cause::unsupported, ESPIPE, "write"}};
    }
    std::atomic<bool> has_refused{false};
  };
  scenario.run = [run = scenario.run](Place place) {
    place.io.os = std::make_shared<RefusingOnce>(place.io.os);
    return run(place);
  };
  return scenario;
}

Holds examine_new_file(const Tree& tree) {
  const auto file = tree.find("out/model.safetensors");
  return judge(file == tree.end() ? 0 : generation_of_file(file->second), 0);
}

Holds examine_replaced_file(const Tree& tree) {
  const auto file = tree.find("out/model.safetensors");
  return judge(file == tree.end() ? 0 : generation_of_file(file->second), old_generation);
}

std::string npz_of(unsigned generation) {
  Tree arrays;
  for (const auto& [name, bytes] : model(generation).tensors)
    arrays[name + ".npy"] = npy_file(bytes);
  return zip_file(arrays);
}

Holds examine_new_npz(const Tree& tree) {
  static const std::string expected = npz_of(new_generation);
  const auto file = tree.find("model.npz");
  if (file == tree.end()) return Holds::before;
  if (file->second != expected) throw Wrong("the exported .npz holds wrong bytes");
  return Holds::after;
}

Holds examine_new_folder(const Tree& tree) {
  Tree found = below(tree, "deep/out/");
  // A second export stages its files inside the first one's folder.
  std::erase_if(found, [](const auto& entry) { return entry.first.starts_with("deep/out/."); });
  if (found == model(new_generation).folder("deep/out")) return Holds::after;
  if (found.empty()) return Holds::before;
  throw Wrong("the exported folder is partial:" + listing(found));
}

Tree folder_in_use() {
  return joined(model(old_generation).folder("out"), {{"out/notes.txt", "the user's own"}});
}

// Files are replaced one at a time, so each is whole but they may be of both generations.
Holds examine_folder_in_use(const Tree& tree) {
  const Tree before = folder_in_use();
  const Tree after = joined(model(new_generation).folder("out"), before);
  Tree found;
  for (const auto& [name, bytes] : before) {
    const auto file = tree.find(name);
    if (file == tree.end()) throw Wrong(name + " is gone");
    if (file->second != bytes && file->second != after.at(name)) throw Wrong(name + " is torn");
    found.insert(*file);
  }
  if (found == after) return Holds::after;
  return found == before ? Holds::before : Holds::part_way;
}

// The old set's files hold the word "old", so that each can be told from its replacement.
Scenario exporting_over_split_set() {
  const auto run = [](const Place& place) {
    return export_files(place.root / "checkpoint", place.root / "out/model.safetensors",
                        {.io = place.io, .overwrite = true, .max_file_size_bytes = 1})
        .statistics;
  };
  const auto disk = std::make_shared<SimulatedDisk>();
  save(model(new_generation).contents(), "/checkpoint", small_save(small_io(disk), false));
  run({"/", small_io(disk)});
  const Tree after = below(read_tree(*disk, "/"), "out/");
  Tree before = after;
  for (auto& [name, bytes] : before) bytes = name.ends_with('/') ? "" : "old";
  const auto observe = [=](const Place& place) {
    Tree found = below(read_tree(*place.io.os, place.root), "out/");
    std::erase_if(found, [&](const auto& entry) { return !after.contains(entry.first); });
    if (found == after) return Holds::after;
    if (found == before) return Holds::before;
    if (!found.contains("out/model.safetensors.index.json")) return Holds::part_way;
    throw Wrong("an index names a mix of old and new files");
  };
  return {.name = "export over a split set",
          .start = joined(saved(new_generation), before),
          .run = run,
          .observe = observe,
          .run_again = run,
          .moves_old_files = true};
}

// The sources seem to belong to another group, so each new file is tried with group access first.
Scenario from_private_sources(Scenario scenario) {
  struct OtherGroup final : aio::ForwardingOs {
    using ForwardingOs::ForwardingOs;
    aio::Status permissions(const Path& path, aio::Permissions& out) override {
      const aio::Status status = ForwardingOs::permissions(path, out);
      if (path.parent_path().filename() == "source") out = {.group = 4001, .mode = 0640};
      return status;
    }
  };
  scenario.run = [run = scenario.run](Place place) {
    place.io.os = std::make_shared<OtherGroup>(place.io.os);
    return run(place);
  };
  return scenario;
}

Statistics read_checkpoint(const Place& place) {
  const Reader reader(place.root / "checkpoint", place.io);
  if (read_generation(reader) != new_generation) throw Wrong("another generation was read");
  return reader.statistics();
}

Statistics stream_tensors(const Path& name, const Place& place) {
  const Reader reader(place.root / name, place.io);
  NamedBytes found;
  TensorStream stream = reader.stream();
  while (const std::optional<StreamedTensor> each = stream.next()) {
    found[each->tensor->name].assign(reinterpret_cast<const char*>(each->bytes.data()),
                                     each->bytes.size());
  }
  if (found != model(new_generation).tensors) throw Wrong("a stream delivered wrong bytes");
  return reader.statistics();
}

Statistics verify_checkpoint(const Place& place) {
  VerifyReport report;
  try {
    report = verify(place.root / "checkpoint", place.io);
  } catch (const Error& error) {
    throw Wrong(std::string("verify threw what it should report: ") + error.what());
  }
  if (!report.ok()) throw Error(report.faults);
  std::uint64_t tensor_bytes = 0;
  for (const auto& entry : model(new_generation).tensors) tensor_bytes += entry.second.size();
  if (report.bytes_checked < tensor_bytes) throw Wrong("verify passed without checking it all");
  return report.statistics;
}

Statistics check_torch_file(const Place& place) {
  aio::Context context(place.io);
  const Path path = place.root / "model.pt";
  const interop::ForeignKind kind = interop::recognise_foreign(context, path).value();
  interop::ForeignReport report;
  try {
    report = interop::check_foreign(context, path, kind);
  } catch (const Error& error) {
    throw Wrong(std::string("the check threw what it should report: ") + error.what());
  }
  if (!report.faults.empty()) {
    if (gravest_kind(report.faults) != ErrorKind::io)
      throw Wrong("a sound file was called damaged");
    throw Error(report.faults);
  }
  if (report.tensor_count != model(new_generation).tensors.size()) {
    throw Wrong("the check passed without seeing every tensor");
  }
  return context.statistics();
}

// Two requests that meet inside a page, each with whole pages and a ragged end.
const std::string& plain_bytes() {
  static const std::string bytes = random_bytes(22'000, 7);
  return bytes;
}
constexpr std::size_t first_request_bytes = 9'000;

// The requests are dropped unseen, so it falls to sync() to report their failures.
Statistics engine_write(const Place& place) {
  aio::Engine engine(place.io);
  aio::Stream stream = engine.open(place.root / "plain.bin", aio::Mode::create);
  const auto bytes = std::as_bytes(std::span(plain_bytes()));
  stream.reserve(bytes.size());
  {
    const aio::Request first = stream.write(0, bytes.first(first_request_bytes));
    const aio::Request rest = stream.write(first_request_bytes, bytes.subspan(first_request_bytes));
  }
  stream.sync();
  stream.close();
  return engine.statistics();
}

Holds examine_plain_file(const Place& place) {
  const Tree tree = read_tree(*place.io.os, place.root);
  if (!tree.contains("plain.bin")) return Holds::before;
  return tree.at("plain.bin") == plain_bytes() ? Holds::after : Holds::part_way;
}

Statistics engine_read(const Place& place) {
  aio::Engine engine(place.io);
  aio::Stream stream = engine.open(place.root / "plain.bin", aio::Mode::read);
  std::string end(plain_bytes().size() - first_request_bytes, '\0');
  aio::Buffer head(first_request_bytes);
  const aio::Request first = stream.read(0, head, head.size());
  const aio::Request rest =
      stream.read(first_request_bytes, std::as_writable_bytes(std::span(end)));
  first.wait();
  rest.wait();
  if (std::string(reinterpret_cast<char*>(head.data()), head.size()) + end != plain_bytes()) {
    throw Wrong("the engine read wrong bytes");
  }
  stream.close();
  return engine.statistics();
}

Scenario converting_to_a_file() {
  Scenario scenario =
      exporting("conversion to a file", torch_source(), "out/model.safetensors", examine_new_file);
  const auto run = [](const Place& place, bool overwrite) {
    return convert(place.root / "model.pt", place.root / "out/model.safetensors",
                   {{place.io, overwrite}})
        .statistics;
  };
  scenario.run = [=](const Place& place) { return run(place, false); };
  scenario.run_again = [=](const Place& place) { run(place, true); };
  return scenario;
}

std::vector<Scenario> make_scenarios() {
  const Tree old_checkpoint = saved(old_generation);
  const Tree source = model(new_generation).folder("source");
  std::vector<Scenario> all{
      saving("first save", {}, "runs/seven/checkpoint", save_memory),
      saving("overwrite", old_checkpoint, "checkpoint", save_memory),
      saving("verified overwrite", old_checkpoint, "checkpoint", save_verified),
      saving("save_files", joined(source, old_checkpoint), "checkpoint", save_folder),
      from_private_sources(saving("save of private files", source, "checkpoint", save_folder)),
      saving("conversion", torch_source(), "checkpoint", save_converted),
      saving("background save", {}, "checkpoint", save_in_background),
      saving("plane-coded save", {}, "checkpoint", save_planes<Compression::zstd>),
      saving("default save of bf16", {}, "checkpoint", save_planes<Compression::automatic>),
      saving_incrementally(),
      copying(),
      sealing_over_sealed(),
      seal_scenario(),
      converting_to_a_file(),
      {"read", saved(new_generation), read_checkpoint},
      {"read with an index", saved_with_index(new_generation), read_checkpoint},
      {"verify with an index", saved_with_index(new_generation), verify_checkpoint},
      covered_read_scenario(),
      {"stream", saved(new_generation), std::bind_front(stream_tensors, "checkpoint")},
      {"stream of a torch file", torch_source(), std::bind_front(stream_tensors, "model.pt")},
      {"verify", saved(new_generation), verify_checkpoint},
      {"check of a torch file", torch_source(), check_torch_file},
      exporting("export to a .npz", {}, "model.npz", examine_new_npz),
      in_order(exporting("export in order", {}, "out/model.safetensors", examine_new_file)),
      exporting("export to a new file", {}, "out/model.safetensors", examine_new_file),
      exporting("export over a file", folder_in_use(), "out/model.safetensors",
                examine_replaced_file),
      exporting("export to a new folder", {}, "deep/out", examine_new_folder),
      exporting("export into a folder", folder_in_use(), "out", examine_folder_in_use),
      exporting_over_split_set(),
      {.name = "engine write", .run = engine_write, .observe = examine_plain_file, .atomic = false},
      {"engine read", {{"plain.bin", plain_bytes()}}, engine_read},
  };
  for (Scenario& each : conversion_scenarios()) all.push_back(std::move(each));
  for (Scenario& each : run_scenarios()) all.push_back(std::move(each));
  if (format::galois::available()) {
    all.push_back(saving("save with parity", {}, "checkpoint", save_with_parity));
    all.push_back(repair_scenario());
    all.push_back(sealed_repair_scenario());
    all.push_back(lost_file_scenario());
    all.push_back(small_seal_scenario());
    all.push_back(small_repair_scenario());
  }
  return all;
}

} // namespace

const std::vector<Scenario>& scenarios() {
  static const std::vector<Scenario> all = make_scenarios();
  return all;
}

const Scenario& scenario_named(std::string_view name) {
  const auto found = std::ranges::find(scenarios(), name, &Scenario::name);
  if (found == scenarios().end()) throw std::out_of_range("no scenario " + std::string(name));
  return *found;
}

std::string Ending::describe() const {
  if (succeeded()) return "success";
  return error ? error->fault().describe() : wrong;
}

Ending attempt(const std::function<Statistics()>& work) {
  try {
    return {.statistics = work()};
  } catch (const Error& error) {
    return {.error = error};
  } catch (const std::exception& error) {
    return {.wrong = std::string("not an Error: ") + error.what()};
  }
}

std::optional<Holds> observe(const Scenario& scenario, const Place& place, Findings& findings) {
  try {
    return scenario.observe(place);
  } catch (const std::exception& error) {
    findings.add(error.what());
    return std::nullopt;
  }
}

} // namespace dscheckpoint::testing
