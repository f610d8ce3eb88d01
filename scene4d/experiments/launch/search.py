"""Hyperparameter search: Optuna proposes the values of the swept overrides, and a launcher runs each trial as a job.

`search.json` holds the proposals, and each trial's directory its result. The Optuna study is rebuilt from them for
every batch of trials, so a search resumes from any point without a database.
"""

import json
import logging
import zlib
from pathlib import Path
from typing import Any, Literal

from scene4d.experiments.config.composition import Job, JobComposer, format_yaml
from scene4d.experiments.config.overrides import Sweep, get_override_key
from scene4d.experiments.launch import dispatch, local, run_directory, sweep_record
from scene4d.experiments.launch.sweep_record import SEARCH_FILE
from scene4d.experiments.specs.base import matches_key
from scene4d.experiments.specs.launcher import LocalLauncherConfig
from scene4d.experiments.tables import read_run_metrics
from scene4d.io.files import read_json, write_text
from scene4d.io.provenance import Provenance, lock_directory
from scene4d.training.monitor import infer_monitor_mode
from scene4d.utils.errors import UserError, import_extra, make_unknown_choice_error
from scene4d.utils.validation import Schema, validate_data

logger = logging.getLogger(__name__)

Parameters = dict[str, int | float]
"""By override key: the value within an interval, or else an index into the sweep's values."""

_MAX_INITIAL_FAILURES = 3
_MAX_INVALID_PROPOSALS = 100
_SIGNIFICANT_DIGITS = 6


class SearchRecord(Schema):
    """The content of `search.json`. Trial `n` runs in the directory `trial_<n>`."""

    version: Literal[1]
    space: dict[str, Any]
    trials: list[Parameters]
    best: dict[str, Any] | None = None


class Search:
    """One search, in the directory `root`."""

    def __init__(self, composer: JobComposer, accept_changed_inputs: bool) -> None:
        self._optuna = import_extra("optuna", "optuna")
        self._optuna.logging.set_verbosity(self._optuna.logging.WARNING)
        self._composer = composer
        self._accept_changed_inputs = accept_changed_inputs
        self._sweeps = {sweep.override.key: sweep for sweep in composer.sweeps}
        if len(self._sweeps) < len(composer.sweeps):
            raise UserError("A search can sample each key only once.")
        if any(matches_key(key, ["launcher", "search", "out"]) for key in self._sweeps):
            raise UserError("A search cannot sample out, or the keys of launcher or search.")
        self._distributions = {key: self._make_distribution(sweep) for key, sweep in self._sweeps.items()}
        self._space = {key: [sweep.kind, sweep.values, sweep.is_logarithmic] for key, sweep in self._sweeps.items()}
        self._trials: list[Parameters] = []

        # Any valid trial gives the settings that all trials share.
        random_study = self._optuna.create_study(sampler=self._optuna.samplers.RandomSampler(seed=0))
        first_job = self._compose_job(self._propose_valid_parameters(random_study))
        if "out" not in first_job.config or first_job.search is None:
            raise UserError(f"scene4d {first_job.spec.command} has no run directory, so it cannot be searched.")
        dispatch.validate_sweep([first_job])
        self._config = first_job.search
        self._metric = self._config.metric or first_job.config.get("monitor")
        if self._config.sampler == "tpe" and not self._metric:
            raise UserError("search=tpe needs search.metric=NAME, such as depth/abs_rel.")
        self._direction = self._config.direction or _infer_direction(self._metric, first_job)
        self._batch_size = self._config.parallel or 1
        if self._config.parallel is None and isinstance(first_job.launcher, LocalLauncherConfig):
            self._batch_size = local.get_concurrency(first_job, first_job.launcher)
        self.root = self._get_root(first_job)

    def run(self) -> int:
        """Resume the unfinished trials, add trials up to `search.trials`, and return the exit status."""
        sweep_record.validate_sweep_directory(self.root, None, is_search=True)
        self._load_trials()  # so that a refusal comes before the lock file is created
        with lock_directory(self.root):
            self._load_trials()
            self._run_trials(range(len(self._trials)))
            while len(self._trials) < self._config.trials and not self._has_only_failures():
                first_index = len(self._trials)
                study = self._rebuild_study()
                for _ in range(min(self._batch_size, self._config.trials - first_index)):
                    self._trials.append(self._propose_valid_parameters(study))
                self._run_trials(range(first_index, len(self._trials)))
            best = self._find_best_trial()
            self._write_record(best)
        if best:
            print(f"Best: {best['directory']}, {self._metric} {best['value']:.6g}, with {' '.join(best['overrides'])}")
        return dispatch.print_outcome(self.root, [self._get_directory(index) for index in range(len(self._trials))])

    def _get_root(self, job: Job) -> Path:
        if job.config["out"]:
            return Path(job.config["out"]).expanduser()
        ignored_keys = [*self._sweeps, *job.command_config.RESUMABLE_KEYS, "search", "launcher"]
        overrides = [text for text in job.spec.overrides if not matches_key(get_override_key(text), ignored_keys)]
        digest = run_directory.compute_digest(format_yaml([self._space, overrides]))
        return Path("outputs", job.spec.command, f"search_{digest}")

    def _get_directory(self, index: int) -> Path:
        return self.root / f"trial_{index:03d}"

    def _load_trials(self) -> None:
        path = self.root / SEARCH_FILE
        if path.exists():
            record = validate_data(SearchRecord, read_json(path), path)
            stored_space = Provenance.create(record.space)
            stored_space.check_unchanged(
                Provenance.create(self._space), f"The search in {self.root} was", "Choose another out=."
            )
            self._trials = list(record.trials)

    def _write_record(self, best: dict[str, Any] | None = None) -> None:
        record = SearchRecord(version=1, space=self._space, trials=self._trials, best=best)
        write_text(self.root / SEARCH_FILE, json.dumps(record.model_dump(), indent=2) + "\n")

    def _run_trials(self, indices: range) -> None:
        jobs = {self._get_directory(index): self._compose_job(self._trials[index]) for index in indices}
        if not jobs:
            return
        claims = dispatch.make_claims(jobs, self._accept_changed_inputs)
        self._write_record()
        sweep_record.record_jobs(self.root, jobs)
        for claim in claims:
            dispatch.store_claim(claim, jobs[claim.directory], self._accept_changed_inputs)
        dispatch.run_unfinished_jobs(jobs)
        for index, job in zip(indices, jobs.values(), strict=True):
            value = self._read_objective(index)
            result = "" if value is None else f": {self._metric} {value:.6g}"
            logger.info("Trial %d, %s%s", index, " ".join(map(str, job.swept_overrides)), result)
        self._validate_metric_name()

    def _compose_job(self, parameters: Parameters) -> Job:
        values = [
            parameters[key] if sweep.kind == "interval" else sweep.values[int(parameters[key])]
            for key, sweep in self._sweeps.items()
        ]
        return self._composer.compose_trial(values)

    def _make_distribution(self, sweep: Sweep) -> Any:
        distributions = self._optuna.distributions
        if sweep.kind == "choice":
            return distributions.CategoricalDistribution(range(len(sweep.values)))
        if sweep.kind == "range":
            return distributions.IntDistribution(0, len(sweep.values) - 1)
        low, high = sweep.values
        distribution_class = distributions.IntDistribution if isinstance(low, int) else distributions.FloatDistribution
        return distribution_class(low, high, log=sweep.is_logarithmic)

    def _rebuild_study(self) -> Any:
        # The sampler's state is not stored, so its seed depends on the trial count; else it would repeat proposals.
        seed = zlib.crc32(f"{self._config.seed} {len(self._trials)}".encode())
        samplers = self._optuna.samplers
        sampler = samplers.TPESampler(seed=seed) if self._config.sampler == "tpe" else samplers.RandomSampler(seed)
        study = self._optuna.create_study(sampler=sampler, direction=self._direction)
        for index, parameters in enumerate(self._trials):
            value = self._read_objective(index)
            if value is not None:
                trial = self._optuna.trial.create_trial(
                    params=parameters, distributions=self._distributions, value=value
                )
                study.add_trial(trial)
        return study

    def _propose_valid_parameters(self, study: Any) -> Parameters:
        """Ask `study` until a proposal gives a valid config. A range may include invalid combinations."""
        errors: list[UserError] = []
        while len(errors) < _MAX_INVALID_PROPOSALS:
            trial = study.ask(self._distributions)
            parameters = {key: self._round_value(key, value) for key, value in trial.params.items()}
            try:
                self._compose_job(parameters)
            except UserError as error:
                errors.append(error)
                study.tell(trial, state=self._optuna.trial.TrialState.FAIL)
                continue
            if errors:
                logger.warning("Skipped %d proposal(s) with an invalid config. The last: %s", len(errors), errors[-1])
            return parameters
        raise errors[-1]

    def _round_value(self, key: str, value: int | float) -> int | float:
        if not isinstance(value, float):
            return value
        low, high = self._sweeps[key].values
        rounded = float(f"{value:.{_SIGNIFICANT_DIGITS}g}")
        return rounded if low <= rounded <= high else value

    def _read_objective(self, index: int) -> float | None:
        results = read_run_metrics(self._get_directory(index))
        return results.metrics.get(self._metric) if results and self._metric else None

    def _has_only_failures(self) -> bool:
        directories = map(self._get_directory, range(len(self._trials)))
        return len(self._trials) >= _MAX_INITIAL_FAILURES and not any(map(run_directory.is_finished, directories))

    def _validate_metric_name(self) -> None:
        """Raise if no finished trial has the metric. One trial alone may lack it because its value is NaN."""
        directories = map(self._get_directory, range(len(self._trials)))
        results = [read_run_metrics(directory) for directory in directories if run_directory.is_finished(directory)]
        names = {name for result in results if result for name in result.metrics}
        is_conclusive = len(results) > 1 or (results and len(self._trials) >= self._config.trials)
        if self._metric and is_conclusive and self._metric not in names:
            raise make_unknown_choice_error("search.metric", self._metric, names)

    def _find_best_trial(self) -> dict[str, Any] | None:
        objectives = {index: self._read_objective(index) for index in range(len(self._trials))}
        values = {index: value for index, value in objectives.items() if value is not None}
        if not values:
            return None
        select = min if self._direction == "minimize" else max
        index = select(values, key=values.__getitem__)
        overrides = [str(override) for override in self._compose_job(self._trials[index]).swept_overrides]
        directory = str(self._get_directory(index))
        return {"directory": directory, "metric": self._metric, "value": values[index], "overrides": overrides}


def _infer_direction(metric: str | None, job: Job) -> str:
    if metric is None:
        return "minimize"  # a random search without a metric compares no trials
    mode = job.config.get("monitor_mode") if metric == job.config.get("monitor") else None
    if mode not in ("min", "max"):
        mode = infer_monitor_mode(metric)
    if mode is None:
        raise UserError(f"search.metric={metric} is not a built-in metric. Set search.direction=minimize or maximize.")
    return f"{mode}imize"


def launch_search(composer: JobComposer, accept_changed_inputs: bool = False) -> int:
    """Run or resume the search on the composer's command line, and return the exit status."""
    return Search(composer, accept_changed_inputs).run()
