"""What people call a row of totals or of statistics. A word only raises a suspicion, which the numbers must confirm."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

TOTALS = (  # noqa: SIM905
    "total totals totale totales totaal totalt totaux subtotal subtotale subtotaal sum sums summe zwischensumme "
    "gesamt gesamtsumme gesamtergebnis ergebnis insgesamt somme somma suma soma som summa razem celkem toplam yhteensä "
    "összesen итого всего сумма "
    "合计 总计 小计 合計 総計 總計 小計 합계"
).split()
_STATISTICS = (  # noqa: SIM905
    "mean means average averages avg overall all mittelwert mittel durchschnitt ø moyenne media média promedio "
    "gemiddelde medel średnia среднее 平均 平均值 평균 "
    "median sd std stdev stddev deviation standardabweichung variance "
    "sem rsd cv min max minimum maximum range count n"
).split()
_BREAK = r"[^a-z0-9_\x{c0}-\x{1fff}\x{3040}-\x{d7af}]"
_WORD = rf"(?:^|{_BREAK})(?P<word>{'|'.join(TOTALS + _STATISTICS)})(?:$|{_BREAK})"
_LONGEST = 40  # letters; a longer cell is a remark


def summary_words(text: pa.Array, blanks: pa.Array) -> dict[str, np.ndarray]:
    """The positions of the cells that have each word, as "Mean:" or "Batch 2 total" do and `blanks` do not."""
    labels = text.dictionary_encode()
    lower = pc.utf8_lower(labels.dictionary)
    is_label = pc.and_not(pc.less_equal(pc.utf8_length(lower), _LONGEST), pc.is_in(lower, blanks))
    words = pc.if_else(is_label, pc.struct_field(pc.extract_regex(lower, _WORD), "word"), None).take(labels.indices)
    return {word: pc.indices_nonzero(pc.equal(words, word)).to_numpy() for word in words.drop_null().unique().tolist()}
