"""The built-in row operators."""

from artisan_dagster.rows.api.row_operator import RowOperator
from artisan_dagster.rows.operators.native.alnum_ratio import AlnumRatio
from artisan_dagster.rows.operators.native.decontaminate import Decontaminate
from artisan_dagster.rows.operators.native.dedup_exact import DedupExact
from artisan_dagster.rows.operators.native.dedup_minhash import DedupMinhash
from artisan_dagster.rows.operators.native.empty_content import EmptyContent
from artisan_dagster.rows.operators.native.label_balancer import LabelBalancer
from artisan_dagster.rows.operators.native.leakage_check import LeakageCheck
from artisan_dagster.rows.operators.native.length_band import LengthBand
from artisan_dagster.rows.operators.native.metadata_value_filter import MetadataValueFilter
from artisan_dagster.rows.operators.native.ngram_repetition import NgramRepetition
from artisan_dagster.rows.operators.native.normaliser import Normaliser
from artisan_dagster.rows.operators.native.normalize_whitespace import NormalizeWhitespace
from artisan_dagster.rows.operators.native.profile import Profile
from artisan_dagster.rows.operators.native.regex_filter import RegexFilter
from artisan_dagster.rows.operators.native.sample import Sample
from artisan_dagster.rows.operators.native.split import Split
from artisan_dagster.rows.operators.native.turn_count_band import TurnCountBand

OPERATORS: tuple[RowOperator, ...] = (
    NormalizeWhitespace(),
    Normaliser(),
    EmptyContent(),
    LengthBand(),
    AlnumRatio(),
    NgramRepetition(),
    RegexFilter(),
    MetadataValueFilter(),
    TurnCountBand(),
    Decontaminate(),
    DedupExact(),
    DedupMinhash(),
    Sample(),
    LabelBalancer(),
    Split(),
    Profile(),
    LeakageCheck(),
)
