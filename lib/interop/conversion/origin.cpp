#include "interop/conversion/origin.hpp"

#include "base/failure.hpp"
#include "checkpoint/run/resume.hpp"
#include "format/names.hpp"
#include "format/placeholder.hpp"
#include "interop/check/file_check.hpp"
#include "store/sealed_scope.hpp"

namespace dscheckpoint::interop {
namespace {

using checkpoint::RunFolder;
using checkpoint::Step;

std::optional<std::uint64_t> step_number(const std::string& step) {
  if (step.empty() || step == "latest" || step == "best") return std::nullopt;
  std::uint64_t number = 0;
  const auto parsed = std::from_chars(step.data(), step.data() + step.size(), number);
  if (parsed.ec != std::errc() || parsed.ptr != step.data() + step.size()) {
    refuse("the step must be a number, latest or best, not {}", quote(step));
  }
  return number;
}

bool holds_steps(const std::vector<std::string>& names) {
  return std::ranges::any_of(checkpoint::namings, [&](const checkpoint::Naming& naming) {
    const RunFolder run({}, naming);
    return std::ranges::any_of(names, [&](const std::string& name) {
      return naming.parse(name) || run.is_aside_name(name);
    });
  });
}

bool is_source_folder(aio::Context& context, const store::Place& place) {
  const std::optional<aio::FileStatus> status = find_source(context, place);
  return status && status->type == aio::FileType::directory;
}

[[noreturn]] void fail_no_step(const RunFolder& run, std::string_view what) {
  throw Error(Fault{.kind = ErrorKind::incomplete,
                    .cause = text("the run has no {}", what),
                    .path = to_utf8(run.root()),
                    .advice = "Run `dscheckpoint list` to see its steps"});
}

Step choose_step(aio::Context& context, const RunFolder& run, checkpoint::StepChoice wanted) {
  wanted.takes_pruned = true;
  wanted.only_reads = true;
  checkpoint::Candidates candidates(
      context, run, [&](const std::string& message) { context.warn(message); }, {}, wanted);
  const Step* step = candidates.next();
  if (step == nullptr) {
    fail_no_step(run, wanted.step   ? text("step {}", *wanted.step)
                      : wanted.best ? "step with a metric"
                                    : "committed step");
  }
  if (wanted.is_latest()) candidates.accept();
  return *step;
}

// Trainer keeps its best step in its own state. A Manager records each step's metric.
Step best_step(aio::Context& context, const RunFolder& run) {
  const Step latest = choose_step(context, run, {});
  if (run.naming().last_file == "trainer_state.json") {
    const store::Place path = latest.place() / run.naming().last_file;
    const json::Document state = parsing(path, {}, [&] {
      return read_python_json(Region::holding(read_source_file(context, path)));
    });
    const auto best = state::member_of(state.root(), "best_model_checkpoint");
    if (!best || best->type() != json::Type::string)
      fail_no_step(run, "best step, as Trainer had no metric_for_best_model");
    const auto number =
        run.naming().parse(best->string().substr(best->string().find_last_of("/\\") + 1));
    if (!number) fail_no_step(run, text("step at {}", quote(best->string())));
    return choose_step(context, run, {.step = number});
  }
  std::optional<bool> higher_is_better;
  for (const Step& step : run.list(context)) {
    if (step.higher_is_better && is_in(latest.lineage, step))
      higher_is_better = step.higher_is_better;
  }
  Step best = choose_step(context, run,
                          {.best = true, .higher_is_better = higher_is_better.value_or(false)});
  if (!higher_is_better) {
    refuse("the run does not record whether a low or a high metric is better; name the step by its "
           "number, as `dscheckpoint list` shows it");
  }
  return best;
}

std::vector<Origin> steps_of(aio::Context& context, const RunFolder& run, const std::string& step,
                             std::uint64_t count) {
  const Step last = step == "best" ? best_step(context, run)
                                   : choose_step(context, run, {.step = step_number(step)});
  if (count <= 1) return {origin_at(context, last.place())};
  std::vector<Step> steps = run.list(context);
  std::erase_if(steps, [&](const Step& each) {
    if (each.path == last.path) return false;
    // A step without its manifest does not say where it belongs, and must not be passed over.
    if (each.fault && !each.has_manifest() && !each.plain) return each.step > last.step;
    return (each.is_aside && each.superseded) || !is_in(last.lineage, each) ||
           each.step > last.step;
  });
  std::ranges::stable_sort(steps, {}, &Step::step);
  if (steps.size() < count) {
    refuse("{} steps were asked for, but the run has only {} up to step {}", count, steps.size(),
           last.step);
  }
  std::vector<Origin> origins;
  for (const Step& each : std::span(steps).last(count)) {
    if (each.fault) throw Error(*each.fault);
    origins.push_back(origin_at(context, each.place()));
  }
  return origins;
}

} // namespace

std::optional<std::string> Origin::weights_file() const {
  for (const char* name :
       {"model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors",
        "diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.safetensors.index.json",
        "pytorch_model.bin", "pytorch_model.bin.index.json", "adapter_model.bin"}) {
    if (has(name)) return name;
  }
  return std::nullopt;
}

Origin origin_at(aio::Context& context, const store::Place& place) {
  // DeepSpeed may have saved over a tag of its adapter's, whose manifest is then out of date.
  const auto is_deepspeeds_own = [&](const char* name) {
    const std::optional<aio::FileStatus> file = status_if_visible(context, place / name);
    return file && file->size_bytes > format::placeholder_text.size();
  };
  const auto is_overwritten = [&] {
    return is_deepspeeds_own("mp_rank_00_model_states.pt") ||
           is_deepspeeds_own("zero_pp_rank_0_mp_rank_00_model_states.pt");
  };
  // A checkpoint can be read without the right to list its folder.
  const bool may_be_ours = !place.is_local() && !has_foreign_name(to_utf8(place.filename()));
  if (may_be_ours && starts_like_manifest(context, place) && !is_overwritten()) return {place, {}};
  if (!is_source_folder(context, place)) return {place, {}};
  if (starts_like_manifest(context, place) && !is_overwritten()) return {place, {}};
  Origin origin{place, list_source(context, place)};
  if (store::holds_checkpoint(context, place, origin.names) && !is_overwritten())
    origin.names.clear();
  if (origin.has("latest") && !origin.weights_file()) {
    const std::optional<aio::FileStatus> latest = find_source(context, place / "latest");
    if (latest && latest->type == aio::FileType::regular) origin.tag = latest_tag(context, place);
  }
  return origin;
}

std::vector<Origin> find_origins(aio::Context& context, const aio::Path& typed,
                                 const std::string& step, std::uint64_t count, bool prefers_steps) {
  const std::optional<std::uint64_t> number = step_number(step);
  Origin origin = origin_at(context, store::locate(context, typed));
  const bool asks_for_run = !step.empty() || count > 0;
  // A checkpoint may lie in the folder of a run, beside its steps.
  const bool may_hide_run =
      asks_for_run && origin.names.empty() && is_source_folder(context, origin.place);
  if (holds_steps(may_hide_run ? list_source(context, origin.place) : origin.names)) {
    if (asks_for_run || prefers_steps || !origin.weights_file()) {
      return steps_of(context, RunFolder::detect(context, origin.place), step, count);
    }
    context.warn(
        text("{} has weights of its own, which are taken. For one of its steps, name the step",
             to_utf8(typed)));
  } else if (asks_for_run) {
    const std::string tag = text("global_step{}", number.value_or(0));
    if (count > 0 || step == "best" || !origin.has(number ? tag : "latest")) {
      refuse("{} is not the folder of a run{}", to_utf8(typed),
             number ? text(" with a step {}", *number) : "");
    }
    origin.tag = number ? tag : latest_tag(context, origin.place);
  }
  return {origin};
}

void check_nothing_hidden(aio::Context& context, const store::Place& destination) {
  if (!is_source_folder(context, destination)) return;
  const Origin folder = origin_at(context, destination);
  const std::optional<std::string> weights = folder.weights_file();
  if (!weights && !holds_steps(folder.names)) return;
  throw Error(Fault{.kind = ErrorKind::exists,
                    .cause = text("it holds {}, which a checkpoint there would hide",
                                  weights.value_or("the steps of a run")),
                    .path = to_utf8(destination),
                    .advice = "Choose another destination, which comes last"});
}

std::string read_source_file(aio::Context& context, const store::Place& path) {
  OpenFiles files(context);
  const auto file = std::make_shared<SourceFile>(files, path, source_status(context, path));
  check_limit(text("the size of {}", to_utf8(path)), file->size_bytes(), most_small_file_bytes);
  std::string content = whole_file(file).read_text(0, file->size_bytes());
  file->check_unchanged();
  return content;
}

std::string latest_tag(aio::Context& context, const store::Place& folder) {
  constexpr std::string_view spaces = " \t\r\n";
  std::string tag(without_byte_order_mark(read_source_file(context, folder / "latest")));
  tag.erase(tag.find_last_not_of(spaces) + 1).erase(0, tag.find_first_not_of(spaces));
  parsing(folder / "latest", {}, [&] {
    if (tag.empty() || !is_utf8(tag)) malformed("it does not name a tag");
    format::check_stored_path(tag);
  });
  return tag;
}

Derivation derive_from(aio::Context& context, const store::Place& place, const Unknown& unknown) {
  Derivation derivation = checkpoint::derive(context, open(context, place, {unknown}));
  const std::optional<RunRecord>& run = derivation.sets.front()->manifest().run;
  if (run && !run->pruned.empty()) {
    context.warn(
        text("{}: {}", to_utf8(place), checkpoint::pruned_fault(place, run->pruned).cause));
  }
  return derivation;
}

} // namespace dscheckpoint::interop
